// The report: one HTML page that holds its data, style and script, and fetches nothing.
#pragma once

#include <span>
#include <string_view>

#include "report/run_log.h"

namespace lmsmith {

// page.html, with page.css and page.js inside it.
extern const std::string_view kPageTemplate;

std::string render_report(std::span<const RunLog> runs);

}  // namespace lmsmith
