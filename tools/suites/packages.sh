# Builds the last commit as wheels for two Python versions, and from Git, and runs each outside the checkout.
# It compiles the library twice, so it is not part of tools/test.
install_packages "${BUILD_PACKAGES[@]}" git python3-venv python3-dev
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp examples/digits/digits.pt2 examples/digits/read_digit.cpp examples/extension/snake.cpp "$work"
cd "$work"
unset PYTHONPATH

check() {
  "$2" -m venv "$1"
  "$1/bin/pip" install -q "${@:3}"
  readelf -h "$1/bin/taper" >/dev/null  # It is no script.
  "$1/bin/taper" convert digits.pt2 digits.onnx
  "$1/bin/taper" run digits.pt2
  { "$1/bin/taper" serve digits.pt2 2>&1 || true; } | grep 'python -m taper.export'  # The text library has answered.
  TAPER_EXTENSIONS_DIR=$1 "$1/bin/python" -c '
import numpy as np, taper, taper.utils.cpp_extension as extension
image = np.zeros((1, 1, 16, 16), np.float32)
image[..., 2:14, 7:9] = 1
model = taper.load("digits.pt2").requires_grad_()
assert model(image).argmax().item() == 1
model(image).sum().backward()
assert extension.load("snake", "snake.cpp").snake(taper.zeros(1, 1), taper.ones(1)).item() == 0'
  # It needs nothing from its host but the C and C++ libraries, and zlib.
  ! readelf -d "$1"/lib/*/site-packages/taper/{_C*.so,lib/libtaper{,_distributed,_text}.so,bin/taper} | grep NEEDED |
    grep -Ev 'lib(taper|taper_distributed|taper_gpu|taper_text|c|m|z|gcc_s|stdc\+\+)\.so|ld-linux' || exit 1
  printf '%s\n' 'project(user CXX)' 'find_package(taper REQUIRED)' 'add_executable(user read_digit.cpp)' \
    'target_link_libraries(user taper::taper)' >CMakeLists.txt
  cmake -Wno-dev -B "$1/user" -DCMAKE_PREFIX_PATH="$("$1/bin/python" -c 'import taper.utils as u; print(u.cmake_prefix_path)')"
  cmake --build "$1/user"
  "$1/user/user" digits.pt2 "$root/examples/digits/three.txt" | grep 'This is a 3'
}

git clone -q "$root" source
TAPER_DIST=$work/dist source/tools/wheels 3.10 3.13 2>&1 | tee wheels.log
(($(grep -c 'Building CXX object.*op_table' wheels.log) == 1)) || { echo "the core was not compiled once"; exit 1; }
[[ -z $(find dist -name '*.whl' -size +11718k) ]] || { echo "a wheel is over 12 MB"; exit 1; }
rm -rf source
for version in 3.10 3.13; do check "$version" "$(python_of $version)" dist/taper-*-cp"${version/./}"-*manylinux*.whl; done
check from-git python3 "git+file://$root"
ls -l dist
echo "packages: all run"
