// A configuration file, which must say the same once written back, and the values that have a syntax of their own.
#include "train/config/settings.h"

#include "core/units.h"
#include "data/split.h"
#include "fuzz.h"
#include "platform/socket.h"

void lmsmith::fuzz(std::string_view input) {
  const TrainOptions options = read_config_file(as_file("config.toml", input));
  const std::string text = config_file_text(options);
  require(config_file_text(read_config_file(as_file("config.toml", text))) == text);

  if (const auto address = os::Address::parse(options.rendezvous.value_or(""))) require(address->port > 0);
  if (options.memory_limit) require(parse_bytes(*options.memory_limit, "--memory-limit") > 0);
  if (options.split) {
    const Split split(*options.split);
    require(split.train_end(1000) <= split.validation_end(1000) && split.validation_end(1000) <= 1000);
  }
}
