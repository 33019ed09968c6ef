# Runs the tests under the address and undefined-behaviour sanitizers, or under the thread sanitizer.
#   tools/test sanitizers address|thread [PYTEST ARGUMENT]...
kind=${1:?say address or thread}
shift
build_sanitized "$kind"
use_cuda
export UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS=halt_on_error=1:die_after_fork=0:allocator_may_return_null=1
export ASAN_OPTIONS=allocator_may_return_null=1
(($#)) || ctest --test-dir "build-$kind" --output-on-failure --parallel "$(nproc)"

# Python never frees all that it holds, and PyTorch's own threads are not instrumented.
ASAN_OPTIONS+=:detect_leaks=0
TSAN_OPTIONS+=:ignore_noninstrumented_modules=1
runtime=$(clang-19 -print-file-name="libclang_rt.${kind:0:1}san-$(uname -m).so")
(($#)) || set -- --numprocesses=auto --maxprocesses=4 --dist=worksteal
# The runtime must find the C++ library at its start, to follow exceptions. A conda environment has its own.
library=$(dirname "$(command -v python)")/../lib/libstdc++.so.6
[[ -e $library ]] || library=libstdc++.so.6
LD_PRELOAD="$runtime $library" PYTHONPATH=$PWD/build-$kind/python \
  OMP_NUM_THREADS=1 python -m pytest -m "not unsanitized" "$@"
