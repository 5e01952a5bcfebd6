// A model's Jinja chat template.
#include "fuzz.h"
#include "tokenizer/jinja.h"

void lmsmith::fuzz(std::string_view input) {
  const ChatMessage messages[] = {{"system", ""}, {"user", " a\n"}, {"assistant", "b"}};
  for (const Fragment& fragment : render_template(input, {messages, true, "<s>", "</s>"}))
    require(fragment.message < 3);
}
