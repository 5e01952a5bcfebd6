find_path(LMSMITH_XXHASH_INCLUDE xxhash.h REQUIRED) # Debian: libxxhash-dev

lmsmith_room(tokenizer USES hub)
target_include_directories(lmsmith_tokenizer SYSTEM PRIVATE ${LMSMITH_XXHASH_INCLUDE})
