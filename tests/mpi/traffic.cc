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
int MPI_Test(MPI_Request* request, int* done, MPI_Status* status) {
  traffic.in_flight = false;
  return PMPI_Test(request, done, status);
}
int MPI_Iallreduce(const void* in, void* out, int count, MPI_Datatype type, MPI_Op op,
                   MPI_Comm comm, MPI_Request* request) {
  traffic.collective_numbers += count;
  return PMPI_Iallreduce(in, out, count, type, op, comm, request);
}
int MPI_Iallgather(const void* in, int count, MPI_Datatype type, void* out, int out_count,
                   MPI_Datatype out_type, MPI_Comm comm, MPI_Request* request) {
  traffic.collective_numbers += count;
  return PMPI_Iallgather(in, count, type, out, out_count, out_type, comm, request);
}
int MPI_Iallgatherv(const void* in, int count, MPI_Datatype type, void* out, const int* counts,
                    const int* starts, MPI_Datatype out_type, MPI_Comm comm, MPI_Request* request) {
  traffic.collective_numbers += count;
  return PMPI_Iallgatherv(in, count, type, out, counts, starts, out_type, comm, request);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
