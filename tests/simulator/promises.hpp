#pragma once
#include <string>
#include <vector>

#include "tests/simulator/run.hpp"

namespace dictcomm::sim {

/// Each way in which the run has broken a promise of the library's. Empty if it has kept them all.
std::vector<std::string> broken_promises(const Scenario& scenario, const Record& record);

}  // namespace dictcomm::sim
