#pragma once
// Comes before all else of dictcomm's. A header that cannot be found is the one error after which a compiler stops, so
// each check names one, where #error would be followed by pages of consequences.
#include <cstddef>

#if __cplusplus <= 201703L
#include "dictcomm needs C++20; compile with -std=c++20 or later"
#endif

// The API has strings inside its structs, so no linker would notice another layout.
#ifdef _GLIBCXX_USE_CXX11_ABI
#define DICTCOMM_OWN_STRING_ABI _GLIBCXX_USE_CXX11_ABI
#else
#define DICTCOMM_OWN_STRING_ABI 2  // not libstdc++
#endif
#ifndef DICTCOMM_STRING_ABI  // the library's; its CMake and pkg-config packages give it where it is not the usual one
#define DICTCOMM_STRING_ABI 1
#endif
#if DICTCOMM_OWN_STRING_ABI + DICTCOMM_STRING_ABI == 1
#include "this program and dictcomm differ in _GLIBCXX_USE_CXX11_ABI; build both with the same value"
#elif DICTCOMM_OWN_STRING_ABI != DICTCOMM_STRING_ABI
#include "this program and dictcomm use different C++ standard libraries; build both with the same -stdlib"
#endif

/// Marks what the shared library exports. Everything else in it is hidden.
#define DICTCOMM_API __attribute__((visibility("default")))
