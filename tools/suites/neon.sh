# Cross-compiles for 64-bit Arm, and runs the C++ tests and whole models under qemu. It adds Debian's arm64
# architecture to the machine, for a few libraries. Arguments go to pytest.
build_everything
as_root dpkg --add-architecture arm64
install_packages g++-aarch64-linux-gnu qemu-user {libstdc++6,zlib1g-dev,libdeflate-dev,libgtest-dev}:arm64 \
  {libpcre2-dev,libutf8proc-dev}:arm64
cmake -S . -B build-neon -G Ninja --toolchain cmake/aarch64.cmake -DTAPER_TESTS=ON -DTAPER_WERROR=ON
cmake --build build-neon --parallel "$(nproc)"
# qemu 7.2 aborts when a forked child starts a thread.
for isa in baseline neon; do
  TAPER_ISA=$isa qemu-aarch64 build-neon/tests/taper_tests --gtest_brief=1 --gtest_filter='-Pool.SurvivesFork:Host.*'
  TAPER_ISA=$isa qemu-aarch64 build-neon/tests/text_tests --gtest_brief=1
done

printf '#!/bin/sh\nexec qemu-aarch64 "$(dirname "$0")/bin/taper" "$@"\n' >build-neon/emulated
chmod +x build-neon/emulated
TAPER_TEST_COMMAND=$PWD/build-neon/emulated python -m pytest tests/models/test_models.py -k architecture "$@"
