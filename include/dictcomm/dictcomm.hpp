#pragma once
// The whole API.
#include <dictcomm/codec.hpp>
#include <dictcomm/communicator.hpp>
#include <dictcomm/concat.hpp>
#include <dictcomm/error.hpp>
#include <dictcomm/object.hpp>
#include <dictcomm/value.hpp>
