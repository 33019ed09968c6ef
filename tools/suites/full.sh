# Runs all that tools/test does, and also the cases that are marked `repeat`. Arguments go to pytest.
build_everything
use_cuda
run_cpp_and_python_tests "$@"
