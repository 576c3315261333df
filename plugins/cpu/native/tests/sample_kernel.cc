// Compiled to a relocatable object that has data, zeroed data, constants and a runtime call.
#include <cstdint>

extern "C" {

double sample_scale = 2.5;
int64_t sample_calls;

void sample(void* const* arguments, int64_t task, int64_t /*worker*/,
            const volatile int32_t* /*stop*/) {
  double& value = static_cast<double*>(arguments[0])[task];
  value = __builtin_fmod(value * sample_scale, 7.25) + static_cast<double>(sample_calls++);
}
}
