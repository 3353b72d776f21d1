// A rank for launch.sh. Each argument is a step, and the script checks what the steps print.
#include <link.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <set>
#include <sstream>

#include <dictcomm/mpi.hpp>

namespace {

namespace dc = dictcomm;

// In one write, so that the lines of different ranks stay apart.
template <class... Parts>
void say(const Parts&... parts) {
  std::ostringstream line;
  (line << ... << parts) << '\n';
  std::cout << line.str() << std::flush;
}

std::multiset<std::string> environment() {
  std::multiset<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace(*entry);
  return entries;
}

void sum(dc::Communicator comm) {
  say("rank ", comm.rank(), " of ", comm.size(), ": sum ", comm.all_reduce(comm.rank() + 1).as<int>());
}

void connect() {
  const auto before = environment();
  sum(dc::Communicator::connect());
  for (const std::string& entry : environment()) {
    if (!before.contains(entry)) throw std::runtime_error("connect set " + entry);
  }
  if (environment() != before) throw std::runtime_error("connect unset a variable");
}

void sum_with_mpi() {
  int ranks = 1;
  MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  say("MPI has ", ranks, " ranks");
}

// Even and odd ranks apart, each group in reverse order.
void connect_halves() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
  auto comm = dc::connect(half);
  MPI_Comm_free(&half);
  say("world rank ", rank, " is ", comm.rank(), " of ", comm.size(), ": sum ", comm.all_reduce(rank).as<int>());
}

void say_error(const std::function<void()>& action) {
  try {
    action();
  } catch (const dc::Error& error) {
    say(name(error.code()), ": ", error.what());
  }
}

void connect_wrongly(MPI_Comm comm, const dc::Config& config = {}) {
  say_error([&] { dc::connect(comm, config); });
}

// A connect that fails may leave a collective pending, so each gets an MPI communicator of its own.
void on_a_copy(const std::function<void(MPI_Comm, int)>& action) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &copy);
  action(copy, rank);
  MPI_Barrier(MPI_COMM_WORLD);
}

// Rank 1 comes once rank 0 has given up, and so has MPI use the buffers that rank 0 left with it.
void connect_in_turns(MPI_Comm comm, int rank) {
  if (rank == 0) connect_wrongly(comm);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 1) connect_wrongly(comm);
}

void connect_interrupted(MPI_Comm comm, int rank) {
  if (rank == 0) connect_wrongly(comm, {.connect_timeout = std::chrono::hours(1), .interrupted = [] { return true; }});
}

// Rank 1 gathers the length of its greeting and then the greeting, as a later version would.
void connect_to_version_99(MPI_Comm comm, int rank) {
  if (rank == 0) return connect_wrongly(comm, {.connect_timeout = std::chrono::seconds(30)});
  std::string greetings("......DCRV\x63\0", 12);
  int lengths[] = {0, 6};
  const int starts[] = {0, 6};
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallgather(MPI_IN_PLACE, 1, MPI_INT, lengths, 1, MPI_INT, comm, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  if (lengths[0] != 6) throw std::runtime_error("rank 0 did not begin with a greeting");
  MPI_Iallgatherv(MPI_IN_PLACE, 6, MPI_BYTE, greetings.data(), lengths, starts, MPI_BYTE, comm, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

void count_pmix_libraries() {
  int count = 0;
  const auto visit = [](dl_phdr_info* library, std::size_t /*size*/, void* total) {
    if (std::string_view(library->dlpi_name).find("/libpmix.so") != std::string_view::npos) ++*static_cast<int*>(total);
    return 0;
  };
  dl_iterate_phdr(visit, &count);
  say("copies of libpmix: ", count);
}

// Rank 0 runs out of time while the others are held back, and then all connect.
void connect_late() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 0) say_error([] { dc::Communicator::connect({.connect_timeout = std::chrono::milliseconds(200)}); });
  MPI_Barrier(MPI_COMM_WORLD);
  connect();
}

// Batch norm's statistics, from batches of 1, 0 and 3 samples.
void batch_statistics() {
  auto comm = dc::Communicator::connect();
  const std::vector<double> batch = std::vector<std::vector<double>>{{2}, {}, {1, 3, 6}}.at(comm.rank());
  const auto samples = static_cast<double>(batch.size());
  double mean = 0;
  double square = 0;
  for (const double x : batch) {
    mean += x;
    square += x * x;
  }
  const auto moments = [&] {
    return dc::Dict{{"x", dc::Tensor::from({mean / samples}, {1})}, {"xx", square / samples}};
  };
  const dc::Dict mine = moments();
  const dc::Reduced all = comm.all_reduce(mine, {.op = dc::Op::mean, .weight = samples});
  if (dc::encode(mine) != dc::encode(moments())) throw std::runtime_error("the input changed");
  say("of ", comm.size(), ": x ", all.values.at("x").as<double>(), ", xx ", all.values.at("xx").as<double>());
}

void abort_first_attempt() {
  const char* restarts = std::getenv("TORCHELASTIC_RESTART_COUNT");
  if (restarts == nullptr || std::string_view(restarts) != "0") return;
  auto comm = dc::Communicator::connect();
  auto spare = dc::Communicator::connect();
  if (comm.rank() == 1) comm.abort("bad batch");
  say_error([&] { comm.barrier(); });
  spare.barrier();  // torchrun ends all workers as soon as one has failed
  throw std::runtime_error("the first attempt fails");
}

void survive() {
  auto comm = dc::Communicator::connect();
  comm.commit();
  if (comm.rank() == 0) std::raise(SIGKILL);
  comm = comm.recover();
  sleep(2);  // a launcher that ends the job would do so now
  sum(std::move(comm));
}

void run(const std::string& step) {
  if (step == "connect") return connect();
  if (step == "init") return static_cast<void>(MPI_Init(nullptr, nullptr));
  if (step == "finalize") return static_cast<void>(MPI_Finalize());
  if (step == "mpi-sum") return sum_with_mpi();
  if (step == "halves") return connect_halves();
  if (step == "wrong-time") return connect_wrongly(MPI_COMM_WORLD);
  if (step == "null") return connect_wrongly(MPI_COMM_NULL);
  if (step == "refused") return say_error(connect);
  if (step == "absent") return on_a_copy(connect_in_turns);
  if (step == "interrupted") return on_a_copy(connect_interrupted);
  if (step == "other-version") return on_a_copy(connect_to_version_99);
  if (step == "count-pmix") return count_pmix_libraries();
  if (step == "survive") return survive();
  if (step == "late") return connect_late();
  if (step == "batches") return batch_statistics();
  if (step == "abort-first-attempt") return abort_first_attempt();
  throw std::runtime_error("there is no step " + step);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    for (int i = 1; i < argc; ++i) run(argv[i]);
  } catch (const std::exception& error) {
    say("failed: ", error.what());
    return 1;
  }
}
