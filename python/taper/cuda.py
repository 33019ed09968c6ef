"""What a script asks before it chooses a device."""


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


def manual_seed(seed: int) -> None:
    """There is no device to seed."""


manual_seed_all = manual_seed
