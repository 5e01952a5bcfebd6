# Static where possible, so that the program runs on hosts that lack it. Debian: libpcre2-dev.
find_path(LMSMITH_PCRE2_INCLUDE pcre2.h REQUIRED)
find_library(LMSMITH_PCRE2 NAMES libpcre2-8.a pcre2-8 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp jinja/*.cpp)
lmsmith_component(tokenizer USES hub SOURCES ${sources})
target_include_directories(lmsmith_tokenizer SYSTEM PRIVATE ${LMSMITH_PCRE2_INCLUDE})
target_link_libraries(lmsmith_tokenizer PRIVATE ${LMSMITH_PCRE2})
