# What the commands in this folder share. Sourcing it moves to the project's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

BUILD_PACKAGES=(g++ cmake make ninja-build ccache python3 libhwy-dev libfmt-dev rapidjson-dev
  zlib1g-dev libdeflate-dev libcli11-dev libkissfft-dev libboost-dev libflatbuffers-dev flatbuffers-compiler
  libprotozero-dev libpcre2-dev libutf8proc-dev libsndfile1-dev libsoxr-dev)
TEST_PACKAGES=(git libgtest-dev libopenblas0-pthread espeak-ng pkg-config gfortran zip patch
  universal-ctags chromium chromium-driver fonts-dejavu-core libgloo-dev libopenmpi-dev openmpi-bin iproute2
  pocl-opencl-icd ocl-icd-opencl-dev hipcc libamdhip64-dev libamd-comgr-dev rocm-device-libs llvm-15)

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

install_packages() {
  local missing=() package
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) =~ ^(installed)+$ ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Puts a Python with PyTorch and the other test tools first on the PATH. It lives outside the checkout,
# and is made again when tools/requirements.txt changes.
use_oracle() {
  local home=${TAPER_ORACLE:-${XDG_CACHE_HOME:-$HOME/.cache}/taper/oracle}
  if ! cmp -s tools/requirements.txt "$home/requirements.txt"; then
    if [[ -x $home/bin/python ]]; then
      :
    elif command -v micromamba >/dev/null; then  # PyPI's PyTorch brings gigabytes of CUDA with it.
      micromamba create -y -q -p "$home" -c conda-forge python=3.12 pip pytorch-cpu=2.13.0 'torchvision=0.28.0=cpu*'
    else
      install_packages python3-venv python3-dev
      python3 -m venv "$home"
    fi
    "$home/bin/python" -m pip install -q -r tools/requirements.txt
    # It asks for all of JupyterLab, which reading a trace does not need.
    "$home/bin/python" -m pip install -q --no-deps HolisticTraceAnalysis==0.5.0
    cp tools/requirements.txt "$home/requirements.txt"
  fi
  export PATH=$home/bin:$PATH
}

has_cuda() {
  local file
  for file in bin/nvcc lib64/libnvrtc.so.13 include/cudnn.h include/nccl.h; do
    [[ -e $CUDA_HOME/$file ]] || return 1
  done
}

install_cuda_from_conda() {
  micromamba create -y -q -p "$CUDA_HOME" -c conda-forge cuda-version=13.0 cuda-nvcc-impl cuda-nvrtc-dev cuda-driver-dev \
    libcublas-dev libcusolver-dev libcusparse-dev 'cudnn=9' nccl
  cp -rsn "$CUDA_HOME"/targets/*/{include,lib} "$CUDA_HOME"
}

# Lays NVIDIA's wheels out as a toolkit. PyPI's PyTorch has brought most of them. pip passes over those, as it sees
# them on PYTHONPATH, and they are linked. The others are copied, as nvcc looks for headers beside its real file.
install_cuda_from_wheels() {
  local wheels=$CUDA_HOME/wheels shared folder
  shared=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
  python -m venv --without-pip "$wheels"
  PYTHONPATH=$shared "$wheels/bin/python" -m pip install -q --no-deps \
    nvidia-{cuda-{nvcc,crt,cccl,runtime,nvrtc},nvvm}=='13.0.*' nvidia-{cublas,nvjitlink}=='13.*' \
    nvidia-{cusolver,cusparse}=='12.*' nvidia-cudnn-cu13=='9.*' nvidia-nccl-cu13=='2.*'
  for folder in "$wheels"/lib/python*/site-packages/nvidia/{cu13,cudnn,nccl}; do
    [[ ! -d $folder ]] || cp -rln "$folder"/* "$CUDA_HOME"
  done
  for folder in "$shared"/nvidia/{cu13,cudnn,nccl}; do
    [[ ! -d $folder ]] || cp -rsn "$folder"/* "$CUDA_HOME"
  done
  rm -r "$wheels"
}

# The tests hold the GPU code to CUDA 13 with cuDNN and NCCL, which needs no GPU. This names those in CUDA_HOME, and
# installs them outside the checkout if need be. It follows use_oracle.
use_cuda() {
  export CUDA_HOME=${CUDA_HOME:-/usr/local/cuda}
  has_cuda && return
  CUDA_HOME=${XDG_CACHE_HOME:-$HOME/.cache}/taper/cuda
  has_cuda && return
  rm -rf "$CUDA_HOME"  # It is unfinished, or has links into an oracle that is gone.
  if command -v micromamba >/dev/null; then install_cuda_from_conda; else install_cuda_from_wheels; fi
  ln -s lib "$CUDA_HOME/lib64"
}

# Installs UCC, which only conda-forge has, outside the checkout. Without micromamba, set UCC_HOME to a folder
# that holds UCC and UCX.
use_ucc() {
  export UCC_HOME=${UCC_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/taper/ucc}
  [[ ! -e $UCC_HOME/lib/cmake/ucc ]] || return 0
  command -v micromamba >/dev/null || { echo "The tests of UCC will fail. Install micromamba, or set UCC_HOME" >&2; return; }
  micromamba create -y -q -p "$UCC_HOME" -c conda-forge 'ucc=1.8'
}

# Builds the library, the command, the Python module and the C++ tests in build/. Warnings are errors, here as in
# CI, unless TAPER_WERROR=OFF: clang-tidy reads the same flags, and passes over some warnings without them.
build_everything() {
  install_packages "${BUILD_PACKAGES[@]}" "${TEST_PACKAGES[@]}"
  use_oracle
  use_ucc
  [[ -f build/CMakeCache.txt ]] || export CMAKE_GENERATOR=Ninja
  mkdir -p build # It is locked, so that a second build waits for the first.
  flock build cmake -S . -B build -DTAPER_PYTHON=ON -DTAPER_TESTS=ON -DTAPER_WERROR="${TAPER_WERROR:-ON}" \
    -Ducc_DIR="$UCC_HOME/lib/cmake/ucc" -DPython_EXECUTABLE="$(command -v python)"
  flock build cmake --build build --parallel "$(nproc)"
  export PYTHONPATH=$PWD/build/python
}

# Builds those targets, or all, in build-address/ or build-thread/.
build_sanitized() {
  install_packages "${BUILD_PACKAGES[@]}" "${TEST_PACKAGES[@]}" clang-19 libclang-rt-19-dev llvm-19
  use_oracle
  CC=clang-19 CXX=clang++-19 cmake -S . -B "build-$1" -G Ninja -DTAPER_SANITIZE="$1" -DTAPER_PYTHON=ON \
    -DTAPER_TESTS=ON -DTAPER_EXAMPLES=OFF -DPython_EXECUTABLE="$(command -v python)"
  cmake --build "build-$1" --parallel "$(nproc)" --target "${2:-all}"
  export PATH=$PATH:/usr/lib/llvm-19/bin  # For the symbolizer.
}

# Prints the path of a Python of that version, with its headers and venv.
python_of() {
  local home=${XDG_CACHE_HOME:-$HOME/.cache}/taper/python$1
  local usable='import ensurepip, os, sysconfig; assert os.path.exists(sysconfig.get_path("include") + "/Python.h")'
  if "python$1" -c "$usable" 2>/dev/null; then
    command -v "python$1"
    return
  fi
  if [[ ! -x $home/bin/python ]]; then
    command -v micromamba >/dev/null || { echo "Install Python $1 with its headers, or micromamba" >&2; return 1; }
    micromamba create -y -q -p "$home" -c conda-forge "python=$1" >&2
  fi
  echo "$home/bin/python"
}

# Prints the kind of GPU that was named. With none, it is the one whose driver is loaded, or else OpenCL.
gpu_kind() {
  if [[ $1 =~ ^(cuda|hip|opencl)$ ]]; then
    echo "$1"
  elif [[ -n $1 ]]; then
    echo "The device must be cuda, hip or opencl, not '$1'" >&2
    return 2
  elif [[ -e /dev/nvidiactl ]]; then
    echo cuda
  elif [[ -e /dev/kfd ]]; then
    echo hip
  else
    echo opencl
  fi
}
