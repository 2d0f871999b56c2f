// How often each event has happened since the process began.
#include <map>
#include <mutex>

#include "simcuda.h"

namespace simcuda {

static std::mutex totals_lock;
static std::map<std::string, int64_t> totals;

void count(const std::string& event) {
  std::lock_guard guard(totals_lock);
  totals[event]++;
}

}  // namespace simcuda

extern "C" void simcuda_count(const char* event) { simcuda::count(event); }

// A line for each event: its name, a tab and its total.
extern "C" const char* simcuda_totals() {
  static thread_local std::string text;
  std::lock_guard guard(simcuda::totals_lock);
  text.clear();
  for (const auto& [event, total] : simcuda::totals) text += event + "\t" + std::to_string(total) + "\n";
  return text.c_str();
}
