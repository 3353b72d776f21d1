// A user's program, which crosses the library's boundary with a dict, a Cereal type of its own and exceptions.
#include <dictcomm/dictcomm.hpp>

#include <cereal/types/string.hpp>

#include <iostream>
#include <limits>
#include <string>
#include <vector>

namespace dc = dictcomm;

struct Worker {
  std::string name;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(name);
  }
};

int main() {
  auto comm = dc::Communicator::connect();
  const dc::Reduced sum = comm.all_reduce(dc::Dict{{"seen", comm.rank() + 1}});
  std::string line = "sum " + std::to_string(sum.values.at("seen").as<int>()) + ", names";
  for (const Worker& worker : comm.all_gather_object(Worker{"rank-" + std::to_string(comm.rank())})) {
    line += " " + worker.name;
  }
  try {
    dc::Bytes frame = dc::encode(sum.values);
    frame.pop_back();
    line += ", decoded " + std::to_string(dc::decode(frame).size());
  } catch (const dc::Error& error) {
    line += ", caught " + std::string(dc::name(error.code()));
  }
  try {
    dc::Dict broken{{"w", dc::Tensor::from(std::vector<float>(64, std::numeric_limits<float>::quiet_NaN()))}};
    comm.all_reduce_in_place(broken, {.non_finite = dc::NonFinite::error});
  } catch (const dc::Error& error) {
    line += " and " + std::string(dc::name(error.code()));
  }
  if (comm.rank() == 0) std::cout << line << '\n';
}
