# The page is compiled in, so that the program needs no file beside it.
foreach(part html css js)
  file(READ page.${part} ${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.${part})
endforeach()
string(CONFIGURE "${html}" page @ONLY)
file(CONFIGURE OUTPUT page_template.cpp @ONLY CONTENT [[
#include "report/page.h"
constinit const std::string_view lmsmith::kPageTemplate = R"page(@page@)page";
]])

lmsmith_component(report USES io SOURCES page.cpp run_log.cpp ${CMAKE_CURRENT_BINARY_DIR}/page_template.cpp)
