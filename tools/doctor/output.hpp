// The doctor's stdout. UCX logs there, so from the start of the process all but the report goes to stderr.
#pragma once
#include <string>

namespace dictcomm::detail::doctor {

/// What to print if SIGINT or SIGTERM comes before print_report(), as when a launcher ends a job with a failed rank.
void print_if_stopped(std::string text);

/// Call it once. False if the text could not be written.
bool print_report(const std::string& text);

}  // namespace dictcomm::detail::doctor
