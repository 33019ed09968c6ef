// Reads a digit that is drawn with # in a text file of 16 lines by 16 columns.
//   read_digit digits.pt2 three.txt
#include <taper/taper.h>

#include <fstream>
#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: read_digit MODEL DRAWING\n";
    return 2;
  }
  constexpr size_t kSide = 16;
  std::ifstream drawing(argv[2]);
  if (!drawing) throw std::runtime_error(std::string(argv[2]) + ": cannot open the file");
  std::vector<float> pixels(kSide * kSide);
  std::string line;
  for (size_t y = 0; y < kSide && std::getline(drawing, line); ++y) {
    for (size_t x = 0; x < std::min(kSide, line.size()); ++x) pixels[y * kSide + x] = line[x] == '#' ? 1 : 0;
    std::cout << "  " << line << '\n';
  }

  const taper::Program model = taper::load(argv[1]);
  const taper::Tensor chances = model({taper::from_blob(pixels.data(), {1, 1, kSide, kSide})})[0].softmax(-1);
  std::cout << "This is a " << chances.argmax().item<int>() << " (" << (chances.max() * 100).item<int>()
            << "% sure).\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
