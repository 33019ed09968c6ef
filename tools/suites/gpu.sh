# tools/test gpu [cuda|hip|opencl [ARGUMENT]...]
#   Runs all GPU tests on that kind of device, and bench/gpu.py with the arguments. With no kind it takes the one
#   whose driver is loaded, or else OpenCL. Every part runs, whatever became of the others.
# tools/test gpu --pack FILE [PYTHON VERSION]
#   Writes an archive that runs them on a host with PyTorch and no network.
if [[ ${1:-} == --pack ]]; then
  file=$(cd "$caller" && realpath -m "${2:?name the archive to write}")
  build_everything
  exec tools/pack-gpu-tests "$file" "${@:3}"
fi

device=$(gpu_kind "${1:-}")
if [[ $device == cuda && -z ${TAPER_ORACLE:-} ]]; then  # The usual oracle may have no CUDA, and PyPI's PyTorch has.
  export TAPER_ORACLE=${XDG_CACHE_HOME:-$HOME/.cache}/taper/oracle-cuda
  [[ -x $TAPER_ORACLE/bin/python ]] || { install_packages python3-venv python3-dev && python3 -m venv "$TAPER_ORACLE"; }
fi
build_everything
[[ $device == hip ]] || use_cuda

status=0
tools/run-gpu-tests "$device" "${@:2}" || status=1
if [[ $device == opencl ]]; then
  echo "== races and bounds"
  install_packages oclgrind  # It is not safe for threads.
  mkdir -p build/oclgrind && echo /usr/lib/oclgrind/liboclgrind-rt-icd.so >build/oclgrind/oclgrind.icd
  OCL_ICD_VENDORS=build/oclgrind OCLGRIND_DATA_RACES=1 OCLGRIND_CHECK_API=1 TAPER_KERNEL_CACHE='' OMP_NUM_THREADS=1 \
    python -m pytest --numprocesses=auto --maxprocesses=4 tests/backends/gpu/test_gpu.py -k 'not threads' || status=1
  echo "== other dialects"
  PYTHONPATH+=:tests/support python tests/support/gpu_kernels.py build/kernels sm_90 gfx90a || status=1
fi
((status == 0)) || { echo "Some parts failed. See above" >&2; exit 1; }
