// Three ranks that serve old weights get new ones from two ranks that hold them.
//
//   mpirun -np 5 example_transfer OLD NEW

#include <tpload/tpload.h>

#include <iostream>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  if (argc != 3) {
    std::cerr << "usage: mpirun -np 5 example_transfer OLD NEW\n";
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const bool holds = rank < 2;
  MPI_Comm side = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, holds ? 0 : 1, rank, &side);
  const tpload::Weights weights = tpload::load(argv[holds ? 2 : 1], {}, side);

  tpload::Options options;
  options.verify = true;
  const tpload::Report report =
      holds ? tpload::transfer(weights, {}, options, MPI_COMM_WORLD)
            : tpload::transfer({}, weights.tensors, options, MPI_COMM_WORLD);
  if (rank == 0) std::cout << report.bytes_read << " bytes over " << report.transport << '\n';

  // Only to show what they now hold.
  if (!holds) tpload::save(weights, "received", {}, side);
  MPI_Finalize();
}
