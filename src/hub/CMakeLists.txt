lmsmith_component(hub USES io)

# The interface of OpenSSL 1.1 brings in the two hashes alone, where the newer one would bring in the whole library.
find_library(LMSMITH_CRYPTO NAMES libcrypto.a crypto REQUIRED) # Debian: libssl-dev
target_link_libraries(lmsmith_hub PRIVATE ${LMSMITH_CRYPTO})
target_compile_definitions(lmsmith_hub PRIVATE OPENSSL_API_COMPAT=10100)

# Only the header: the library is opened when a download needs it.
find_path(LMSMITH_CURL_INCLUDE curl/curl.h)
if(LMSMITH_CURL_INCLUDE)
  target_include_directories(lmsmith_hub SYSTEM PRIVATE ${LMSMITH_CURL_INCLUDE})
  target_compile_definitions(lmsmith_hub PRIVATE LMSMITH_HAS_CURL)
  lmsmith_found("hub downloads" "libcurl")
else()
  lmsmith_found("hub downloads" "off (install libcurl4-openssl-dev)")
endif()
