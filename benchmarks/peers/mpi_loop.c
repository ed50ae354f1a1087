// MPI's collectives in loops with no Python in them. `count` is the floats in a rank's block.
#include <mpi.h>

void all_gather(const float* input, float* output, int count, long repeats) {
  while (repeats-- > 0) {
    MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD);
  }
}

void reduce_scatter(const float* input, float* output, int count, long repeats) {
  while (repeats-- > 0) {
    MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
}

void all_to_all(const float* input, float* output, int count, long repeats) {
  while (repeats-- > 0) {
    MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD);
  }
}

// In place if there is no input.
void all_reduce(const float* input, float* output, int count, long repeats) {
  while (repeats-- > 0) {
    MPI_Allreduce(input ? input : MPI_IN_PLACE, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
}

// From rank 0, in place.
void broadcast(const float* input, float* output, int count, long repeats) {
  (void)input;
  while (repeats-- > 0) {
    MPI_Bcast(output, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
  }
}

// To the next rank of a ring, and from the one before.
void sendrecv(const float* input, float* output, int count, long repeats) {
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  while (repeats-- > 0) {
    MPI_Sendrecv(input, count, MPI_FLOAT, (rank + 1) % ranks, 0, output, count, MPI_FLOAT,
                 (rank + ranks - 1) % ranks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
}
