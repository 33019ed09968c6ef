# Cross-compiles for 64-bit Arm with Debian's compiler and its arm64 libraries.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64)
# Those that CMake would find are the build machine's.
set(CMAKE_DISABLE_FIND_PACKAGE_Gloo ON)
set(CMAKE_DISABLE_FIND_PACKAGE_MPI ON)
