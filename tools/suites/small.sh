# Makes the smallest static executable of a packed MiniLM, and compares it with the full build.
# The argument is its instruction set, by default this machine's best.
build_everything
PYTHONPATH+=:bench python bench/small.py "$@"
