// The template language. tests/interop compares real templates' text with Transformers'.
#include "support/testing.h"
#include "tokenizer/jinja/template.h"

namespace lmsmith {
namespace {

std::string rendered(std::string_view source) {
  const jinja::Value variables = jinja::from_json(
      R"({"m": [{"role": "user", "content": " hé "}, {"role": "assistant", "content": "a,b"}], "d": {"z": 1.0, "a": [null, true]}})",
      0);
  const jinja::Budget budget(1 << 20, 1 << 20);
  return jinja::Template(source).render(variables.dict(), 1'000'000'000).bytes;
}

TEST(Jinja, RendersAsPythonDoes) {
  const std::pair<const char*, const char*> cases[] = {
      {"{% for x in m[::-1] %}{{ x.role ~ '}}' if not loop.last else loop.previtem.content }}{% endfor %}\n",
       "assistant}}a,b"},
      {"a {#- it's {{ -#} b\r\n  {% if 0 %}\nx{% elif m|length > 1 %}\ny\n  {% else %}z{% endif +%}\n!", "ab\ny\n\n!"},
      {"{% set n = 'a' %}{% for x in m %}{% set n = 'b' %}{% endfor %}{{ n }}", "a"},
      {"{% set ns = namespace(n=0) %}{% for i in range(9) if i is odd %}{% if i > 5 %}{% break %}{% endif %}"
       "{% set ns.n = ns.n + i %}{% else %}none{% endfor %}{{ ns.n }}",
       "9"},
      {"{% macro f(n, s='-') %}{{ s ~ f(n - 1) if n else 'end' }}{% endmacro %}{{ f(2, s='+') }}", "+-end"},
      {"{% set t | upper %}{{ m[0].content | trim }}{% endset %}{{ t }}{{ t[-1] }}{{ t | length }}", "HÉÉ2"},
      {"{{ d }} {{ d | tojson }} {{ (1,) }} {{ \"it's\" | list | last }}",
       R"({'z': 1.0, 'a': [None, True]} {"z": 1.0, "a": [null, true]} (1,) s)"},
      {"{{ {'b': ['é'], 'a': {}} | tojson(indent=1, sort_keys=true, ensure_ascii=true) }}",
       "{\n \"a\": {},\n \"b\": [\n  \"\\u00e9\"\n ]\n}"},
      {"{% for k, v in d | dictsort %}{{ k }}{% endfor %}{{ d.get('q', 3) }}{{ d.q is undefined }}", "az3True"},
      {"{{ m | selectattr('role', 'equalto', 'user') | map(attribute='role') | map('upper') | join('/') }}", "USER"},
      {"{{ m[1].content.split(',')[-1] }}{{ 'a b c'.rsplit(' ', 1)[0] }}{{ 'xyx'.strip('x').replace('y', 'z') }}",
       "ba bz"},
      {"{{ -7 // 2 }} {{ -7 % 3 }} {{ 1 / 2 }} {{ 1 < 2 < 2 }} {{ 'a' * 2 not in 'baab' }} {{ none or 0 or 'x' }}",
       "-4 2 0.5 False False x"},
      {"{{ '%s=%d' % ('a', 1) }} {{ '{}{k}'.format(1, k=2) }} {{ strftime_now('%b %Y') }}", "a=1 12 Sep 2001"},
      {"{{ dict(d, **{'z': 2}).z }}{{ range(*[1, 3]) | sum }}", "23"},
      {"{% raw %}{{ x }}{% endraw %}{% if false %}{{ x | unheard_of }}{% endif %}", "{{ x }}"},
  };
  for (const auto& [source, expected] : cases) EXPECT_EQ(rendered(source), expected) << source;
}

TEST(Jinja, RefusesByNameAndLine) {
  const std::pair<std::string, const char*> cases[] = {
      {"\n{{ m | wordwrap }}", "line 2: the filter wordwrap"},
      {"{% include 'x' %}", "statement include"},
      {"{{ m.append(1) }}", "method append"},
      {"{% if 1 %}", "endif"},
      {"{{ 'a' + nothing }}", "undefined"},
      {"{{ raise_exception('no system') }}", "no system"},
      {"{{" + std::string(5000, '(') + "}}", "nested"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"},
      {"{% set ns = namespace(x=[]) %}{% for i in range(999) %}{% set ns.x = [ns.x] %}{% endfor %}", "nested"},
      {"{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}", "steps"},
      {"{{ 'a' * 999999999999 }}", "limit"},
  };
  for (const auto& c : cases) EXPECT_THAT([&] { rendered(c.first); }, Refuses(c.second));
}

}  // namespace
}  // namespace lmsmith
