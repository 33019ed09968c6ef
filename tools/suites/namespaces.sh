# Runs every collective on 2, 3 and 4 ranks with both back ends, each rank in a network namespace of its own. The
# whole network is itself in one, and goes with it. That needs root or user namespaces, which tools/test does not.
build_everything
options=(--net --mount)
((EUID == 0)) || options+=(--map-root-user)
unshare "${options[@]}" sh -c 'mount -t tmpfs none /run && exec python tests/support/namespaces.py'
