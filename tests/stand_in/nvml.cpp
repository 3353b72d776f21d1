// Enough of libnvidia-ml for UCX's module to load. UCX then assumes that there is no NVLink.

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" const char* nvmlErrorString(int /*status*/) { return "not supported by the stand-in"; }
