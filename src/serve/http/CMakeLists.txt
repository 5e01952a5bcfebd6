# A component of its own, so that the library, which is slow to compile, is compiled once.
include(Httplib)
set_property(GLOBAL PROPERTY LMSMITH_HTTPLIB "${LMSMITH_HTTPLIB}") # for the tests
if(LMSMITH_HTTPLIB)
  lmsmith_component(http USES platform SOURCES server.cpp)
  target_include_directories(lmsmith_http SYSTEM PRIVATE ${LMSMITH_HTTPLIB})
  target_compile_options(lmsmith_http PRIVATE ${gnu}-O0) # a request costs microseconds here, and more in the model
  lmsmith_licence(cpp-httplib ${LMSMITH_HTTPLIB}/LICENSE)
  file(STRINGS ${LMSMITH_HTTPLIB}/httplib.h version REGEX "^#define CPPHTTPLIB_VERSION ")
  string(REGEX MATCH "[0-9.]+" version "${version}")
  if(version VERSION_LESS lmsmith_httplib_release)
    string(APPEND version ", without the security fixes of ${lmsmith_httplib_release}; keep it on loopback")
  endif()
  lmsmith_found("serve" "cpp-httplib ${version}")
else()
  lmsmith_component(http USES platform SOURCES absent.cpp)
  lmsmith_found("serve" "off, since cpp-httplib could not be fetched; -DLMSMITH_HTTPLIB=DIR names a copy")
endif()
