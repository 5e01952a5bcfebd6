// lmsmith._core: the C++ library's calls, as they are. python/lmsmith makes them Pythonic.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "lmsmith/lmsmith.h"

namespace lmsmith {
namespace {

namespace nb = nanobind;
using Array = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
using Fields = nb::typed<nb::dict, nb::str, nb::any>;
using Ids = std::vector<int32_t>;

// Other threads run meanwhile, and Ctrl-C ends long work. It looks seldom, since they may be slow to give the GIL back.
class WithoutGil {
 public:
  WithoutGil() {
    using Clock = std::chrono::steady_clock;
    set_interruption_check([looked = Clock::now()]() mutable {
      if (Clock::now() - looked < std::chrono::milliseconds(100)) return;
      const nb::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      looked = Clock::now();
    });
  }

 private:
  nb::gil_scoped_release released_;
};
using Unlocked = nb::call_guard<WithoutGil>;

// What a callback raised, kept until the library has stopped in good order.
class Raised {
 public:
  // Calls `callback`, which says whether to go on. Python acts on a Ctrl-C here, as it would between two statements.
  template <class Callback>
  bool goes_on(const Callback& callback) {
    const nb::gil_scoped_acquire locked;
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      return !error_ && callback();
    } catch (const nb::python_error&) {
      error_ = std::current_exception();
      return false;
    }
  }

  template <class Call>
  auto after(const Call& call) {
    auto result = [&] {
      const WithoutGil unlocked;
      return call();
    }();
    if (error_) std::rethrow_exception(error_);
    return result;
  }

 private:
  std::exception_ptr error_;
};

Fields fields_of(const StepMetrics& m) {
  using nb::literals::operator""_a;
  const nb::handle dict(reinterpret_cast<PyObject*>(&PyDict_Type));
  return nb::cast<Fields>(dict("step"_a = m.step, "loss"_a = m.loss, "lr"_a = m.lr, "grad_norm"_a = m.grad_norm,
                               "tokens"_a = m.tokens, "ms"_a = m.ms, "tok_per_s"_a = m.tok_per_s,
                               "skipped"_a = m.skipped, "val_loss"_a = m.val_loss, "val_bpb"_a = m.val_bpb,
                               "val_loss_by_source"_a = dict(m.val_loss_by_source),
                               "initial_val_loss"_a = m.initial_val_loss, "reward_margin"_a = m.reward_margin,
                               "reward_accuracy"_a = m.reward_accuracy, "val_reward_margin"_a = m.val_reward_margin,
                               "val_reward_accuracy"_a = m.val_reward_accuracy));
}

auto train_with(const std::map<std::string, FlagValue>& flags, const std::function<bool(Fields)>& on_step) {
  Raised raised;
  const TrainHooks hooks{[&](const StepMetrics& m) { return raised.goes_on([&] { return on_step(fields_of(m)); }); }};
  const TrainResult r = raised.after([&] { return train(train_options(flags), hooks); });
  return std::tuple(r.ending == Ending::finished, r.step, r.steps, r.loss, r.val_loss, r.val_bpb, r.best_val_loss,
                    r.skipped, r.checkpoint);
}

template <class Prompt, auto kCall>
std::string complete(LanguageModel& model, const Prompt& prompt, const Sampling& sampling,
                     const TextCallback& on_text) {
  Raised raised;
  const auto each = [&](std::string_view piece) { return raised.goes_on([&] { return on_text(piece); }); };
  return raised.after([&] { return (model.*kCall)(prompt, sampling, each); });
}

template <Matrix (LanguageModel::*kCall)(std::span<const int32_t>)>
Array probe(LanguageModel& model, const Ids& ids) {
  auto matrix = std::make_unique<Matrix>(Raised().after([&] { return (model.*kCall)(ids); }));
  const nb::capsule owner(matrix.get(), [](void* owned) noexcept { delete static_cast<Matrix*>(owned); });
  Matrix& owned = *matrix.release();
  return {owned.values.data(), {static_cast<size_t>(owned.rows), static_cast<size_t>(owned.cols)}, owner};
}

// A message may quote a file's name, or its bytes, which need not be UTF-8.
nb::object text_of(std::string_view bytes) {
  return nb::bytes(bytes.data(), bytes.size()).attr("decode")("utf-8", "replace");
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const char* name = dynamic_cast<const InputError*>(&error) != nullptr ? "InputError" : "Error";
    PyErr_SetObject(nb::module_::import_("lmsmith._errors").attr(name).ptr(), text_of(error.what()).ptr());
  }
}

void write_to_sys_stderr(std::string_view text) {
  const nb::gil_scoped_acquire locked;
  try {
    const nb::object stream = nb::module_::import_("sys").attr("stderr");
    stream.attr("write")(text_of(text));
    stream.attr("flush")();
  } catch (nb::python_error& error) {
    // The library cannot stop here, so a Ctrl-C is put back for the next callback to find.
    error.matches(PyExc_KeyboardInterrupt) ? PyErr_SetInterrupt() : error.discard_as_unraisable("lmsmith's log");
  }
}

void bind_functions(nb::module_& m) {
  m.def("version", version);
  m.def("set_quiet", set_quiet, Unlocked());
  m.def(
      "log_through_python", [](bool on, bool redraws) { set_log_writer(on ? write_to_sys_stderr : nullptr, redraws); },
      Unlocked());
  m.def("train", train_with);
  m.def("train_flags", [] {
    std::vector<std::tuple<std::string, size_t, std::string>> flags;
    for (const TrainFlag& flag : train_flags()) flags.emplace_back(flag.name, flag.type.index(), flag.help);
    return flags;
  });
}

void bind_model(nb::module_& m) {
  nb::class_<Sampling>(m, "Sampling")
      .def_rw("max_tokens", &Sampling::max_tokens)
      .def_rw("temperature", &Sampling::temperature)
      .def_rw("top_k", &Sampling::top_k)
      .def_rw("top_p", &Sampling::top_p)
      .def_rw("seed", &Sampling::seed)
      .def_rw("min_p", &Sampling::min_p)
      .def_rw("repetition_penalty", &Sampling::repetition_penalty)
      .def_rw("stop", &Sampling::stop);
  nb::class_<Message>(m, "Message").def(nb::init<std::string, std::string>());

  using Text = const std::string&;
  const auto open = [](LanguageModel* self, Text model, Text device, int threads, Text precision, Text base) {
    new (self) LanguageModel(model, {device, threads, precision}, base);
  };
  const auto evaluate = [](LanguageModel& self, const std::vector<std::string>& data, int64_t seq) {
    const Evaluation e = self.evaluate(data, seq);
    return std::tuple(e.loss, e.perplexity, e.tokens, e.bits_per_byte);
  };
  const auto export_to = [](const LanguageModel& self, Text out, Text format, Text dtype, bool force) {
    self.export_to(out, {format, dtype, force});
  };
  const auto detokenize = [](const LanguageModel& self, const Ids& ids) { return self.detokenize(ids); };
  nb::class_<LanguageModel>(m, "LanguageModel")
      .def("__init__", open, Unlocked())
      .def("tokenize", &LanguageModel::tokenize, Unlocked())
      .def("detokenize", detokenize, Unlocked())
      .def("evaluate", evaluate, Unlocked())
      .def("default_sampling", &LanguageModel::default_sampling, Unlocked())
      .def("generate", complete<std::string, &LanguageModel::generate>)
      .def("chat", complete<std::vector<Message>, &LanguageModel::chat>)
      .def("logits", probe<&LanguageModel::logits>)
      .def("hidden_states", probe<&LanguageModel::hidden_states>)
      .def("export", export_to, Unlocked());
}

}  // namespace
}  // namespace lmsmith

NB_MODULE(_core, m) {
  nanobind::register_exception_translator(lmsmith::translate);
  lmsmith::bind_functions(m);
  lmsmith::bind_model(m);
}
