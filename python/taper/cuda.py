"""What a script asks before it chooses a device."""


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0
