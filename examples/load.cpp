#include <tpload/tpload.h>

#include <iostream>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  tpload::Options options;
  options.dtype = "fp16";
  const tpload::Weights weights = tpload::load(argv[1], options, MPI_COMM_WORLD);
  std::cout << weights.at("model.layers.0.mlp.up_proj.weight").sizes() << '\n';
  MPI_Finalize();
}
