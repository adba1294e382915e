#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <random>
#include <string>

// Stands in for libFuzzer where the compiler has none: runs a fuzzer on each file of a folder, and
// on a fixed series of damaged copies.

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size);

namespace {

std::string damaged(std::string bytes, std::mt19937& random) {
  const std::size_t at = random() % bytes.size();
  switch (random() % 4) {
    case 0:
      return bytes.substr(0, at);
    case 1:
      return bytes.erase(at, 1 + random() % 8);
    case 2:
      return bytes.replace(at, 4, 4, '\xff');
    default:
      bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8));
      return bytes;
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: " << argv[0] << " FOLDER COPIES\n";
    return 2;
  }
  int files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(argv[1])) {
    std::ifstream file(entry.path(), std::ios::binary);
    const std::string bytes(std::istreambuf_iterator<char>(file), {});
    std::mt19937 random(bytes.size());
    for (int copy = 0; copy <= std::stoi(argv[2]); ++copy) {
      const std::string input = copy == 0 ? bytes : damaged(bytes, random);
      LLVMFuzzerTestOneInput(input.data(), input.size());
    }
    ++files;
  }
  std::cout << argv[1] << ": " << files << " files, and " << argv[2] << " damaged copies of each\n";
  return files > 0 ? 0 : 1;
}
