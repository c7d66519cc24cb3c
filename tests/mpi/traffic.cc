#include "mpi/traffic.h"

#include <mpi.h>

#include <algorithm>

using flexattn::test::traffic;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
              MPI_Request* request) {
  traffic.bytes_sent += count;
  traffic.longest = std::max(traffic.longest, count);
  traffic.in_flight = true;
  return PMPI_Isend(data, count, type, to, tag, comm, request);
}
int MPI_Testall(int count, MPI_Request* requests, int* done, MPI_Status* statuses) {
  ++traffic.polls;
  traffic.polls_by_other_threads += std::this_thread::get_id() != traffic.caller ? 1 : 0;
  const int result = PMPI_Testall(count, requests, done, statuses);
  *done = 0;  // As on a slow network.
  return result;
}
int MPI_Waitall(int count, MPI_Request* requests, MPI_Status* statuses) {
  traffic.in_flight = false;
  return PMPI_Waitall(count, requests, statuses);
}
int MPI_Allreduce(const void* in, void* out, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
  traffic.collective_numbers += count;
  return PMPI_Allreduce(in, out, count, type, op, comm);
}
int MPI_Allgatherv(const void* in, int count, MPI_Datatype type, void* out, const int* counts,
                   const int* starts, MPI_Datatype out_type, MPI_Comm comm) {
  traffic.collective_numbers += count;
  return PMPI_Allgatherv(in, count, type, out, counts, starts, out_type, comm);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
