// Runs lanewise operations: fetches and modifies sources, and writes results under EXEC.
#include "cross_lane.h"
#include "floats.h"
#include "lanewise.h"
#include "syntax.h"

namespace isa {
namespace {

// The bits of a register that an operand occupies.
struct Part {
  u8 first = 0, bits = 32;
};

struct Input : Source {
  char type = kWord;
  Part part;
};

struct Output : Operand {
  enum Rest : u8 { kZeroed, kSignExtended, kKept };
  char type = kWord;
  Part part;
  Rest rest = kZeroed;
  bool clamp = false;
  float factor = 1;
};

using Inputs = std::array<Input, kMaxSources>;

constexpr bool IsNarrow(char type) {
  return type == kHalf || type == kBrainFloat || type == kUnsigned16 || type == kSigned16;
}

constexpr bool IsFloat(char type) { return type == kHalf || type == kFloat || type == kDouble; }

// Sets the first `octets` times eight lanes of `to`.
template <class Function>
void Fill(u32* to, unsigned octets, Function value) {
#pragma GCC ivdep
  for (size_t lane = 0; lane < size_t{octets} * 8; ++lane) to[lane] = value(lane);
}

__m256i SpreadBits(u64 mask, unsigned octet) {
  const __m256i bits = _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128);
  return _mm256_cmpeq_epi32(_mm256_set1_epi32(static_cast<int>(mask >> octet * 8)) & bits, bits);
}

u64 GatherBits(const Lanes& flags, unsigned octets) {
  u64 mask = 0;
  for (unsigned at = 0; at < octets * 8; at += 8) {
    mask |= static_cast<u64>(_mm256_movemask_ps(Read<__m256>(&flags[at]))) << at;
  }
  return mask;
}

void Blend(Lanes& to, const Lanes& from, u64 mask, unsigned octets) {
  for (unsigned octet = 0; octet < octets; ++octet) {
    u32* at = &to[octet * 8];
    Write(at, _mm256_blendv_epi8(Read<__m256i>(at), Read<__m256i>(&from[octet * 8]),
                                 SpreadBits(mask, octet)));
  }
}

const u32* Word(const Wave& wave, const Input& input, int word, unsigned octets, Lanes& spare) {
  if (input.kind == Operand::kVector) return wave.v[input.index + word].data();
  const u64 value = wave.Get(input);
  for (unsigned octet = 0; octet < octets; ++octet) {
    Write(&spare[octet * 8], input.type == kLaneMask
                                 ? SpreadBits(value, octet)
                                 : _mm256_set1_epi32(static_cast<int>(value >> 32 * word)));
  }
  return spare.data();
}

// Makes a 32-bit value of an operand, or of the high word of a wide one.
const u32* Modify(const Input& input, const u32* from, unsigned octets, bool flush, Lanes& spare) {
  const auto apply = [&](auto function) {
    Fill(spare.data(), octets, [=](size_t lane) { return function(from[lane]); });
    from = spare.data();
  };
  if (input.part.bits != 32) {
    const int left = 32 - input.part.first - input.part.bits, right = 32 - input.part.bits;
    const u32 keep = !input.sign_extend ? ~0U >> right : input.type == kUnsigned16 ? 0xffff : ~0U;
    apply([=](u32 x) { return static_cast<i32>(x << left) >> right & keep; });
  }
  if (input.type == kHalf) FromHalves(from, spare.data(), static_cast<int>(octets) * 8);
  if (input.type == kBrainFloat) apply([](u32 x) { return x << 16; });
  if (flush && input.type == kFloat) apply([](u32 x) { return FlushBits(x); });
  if (input.absolute || input.negate) {
    const u32 keep = input.absolute ? 0x7fffffff : ~0U, flip = input.negate ? 0x80000000 : 0;
    apply([=](u32 x) { return (x & keep) ^ flip; });
  }
  return from;
}

template <class T>
T Scale(T value, const Output& output, u32 mode) {
  value *= output.factor;
  if (!output.clamp) return value;
  if (std::isnan(value)) return (mode & kClampsNan) != 0 ? 0 : value;
  return value <= 0 ? 0 : std::min<T>(value, 1);
}

// Applies the output modifiers, and narrows the result.
void Finish(const Output& output, u32 mode, unsigned octets, Lanes& low, Lanes& high) {
  const auto apply = [&](auto function) {
    Fill(low.data(), octets, [&](size_t lane) { return function(low[lane]); });
  };
  if (output.type == kDouble && (output.clamp || output.factor != 1)) {
    for (unsigned lane = 0; lane < octets * 8; ++lane) {
      const auto value = std::bit_cast<double>(u64{high[lane]} << 32 | low[lane]);
      const auto bits = std::bit_cast<u64>(Scale(value, output, mode));
      low[lane] = bits;
      high[lane] = bits >> 32;
    }
  } else if (IsFloat(output.type) && (output.clamp || output.factor != 1)) {
    apply([&](u32 x) { return AsBits(Scale(AsFloat(x), output, mode)); });
  } else if (output.clamp) {
    const i32 least = output.type == kSigned16 ? -0x8000 : 0;
    apply([=](u32 x) { return std::clamp(static_cast<i32>(x), least, least + 0xffff); });
  }
  if (output.type == kFloat && (mode & kWritesSubnormals) == 0) apply(FlushBits);
  if (output.type == kHalf) ToHalves(low.data(), static_cast<int>(octets) * 8);
  if (output.type == kUnsigned16 || output.type == kSigned16) {
    apply([](u32 x) { return x & 0xffff; });
  }
}

void Place(const Output& output, const Lanes& old, unsigned octets, Lanes& value) {
  const int first = output.part.first, unused = 32 - output.part.bits;
  const u32 field = ~0U >> unused << first;
  const u32 from_new = output.rest == Output::kSignExtended ? ~0U : field;
  const u32 from_old = output.rest == Output::kKept ? ~field : 0;
  Fill(value.data(), octets, [&](size_t lane) {
    const u32 extended = static_cast<i32>(value[lane] << unused) >> unused;
    return (extended << first & from_new) | (old[lane] & from_old);
  });
}

Part TakePart(Syntax& syntax, std::string_view modifier) {
  const std::string name = syntax.Take(modifier).value_or("DWORD");
  if (name == "DWORD") return {};
  const u8 bits = name.starts_with("BYTE") ? 8 : 16;
  return {static_cast<u8>((name.back() - '0') * bits), bits};
}

class VectorInstruction {
 public:
  VectorInstruction(Syntax& syntax, const LaneOperation& operation, bool clamp)
      : loop_(operation.loop),
        traits_(operation.traits),
        sources_(static_cast<int>(operation.types.size()) - 1),
        immediate_(syntax.Number("bitop3", operation.immediate)),
        chip_(syntax.chip) {
    output_.type = operation.types[0];
    output_.clamp = clamp;
    if (output_.type == kLaneMask) {
      flags_ = syntax.Get(0);
    } else {
      static_cast<Operand&>(output_) = syntax.Vector(0);
      if (Has(kWritesFlags)) flags_ = syntax.Get(1);
    }
    if (IsFloat(output_.type) && !Has(kPacked)) {
      output_.factor = static_cast<float>(syntax.Number("mul", 1)) / syntax.Number("div", 1);
    }
    DecodeInputs(syntax, operation.types);
    if (syntax.dpp) dpp_.emplace(syntax);
    direct_ = output_.kind == Operand::kVector && output_.part.bits == 32 && !Has(kPacked) &&
              !IsNarrow(output_.type) && !clamp && output_.factor == 1;
  }

  void operator()(Wave& wave) const {
    if (wave.indexing) {
      Indexed(wave).Run(wave);
    } else {
      Run(wave);
    }
  }

 private:
  bool Has(Trait trait) const { return (traits_ & trait) != 0; }

  void DecodeInputs(Syntax& syntax, const std::string& types) {
    const bool two_halves = Has(kPacked) || Has(kMixed);
    // Only the encoding keeps op_sel's bit for the result in one place.
    u32 select = !syntax.Flag("op_sel") ? 0 : Field(syntax.first_word, 11, two_halves ? 3 : 4);
    const u32 select_high = two_halves ? syntax.List("op_sel_hi", Has(kPacked) ? 7 : 0) : 0;
    if (Has(kOwnsOpSel)) immediate_ = std::exchange(select, 0);
    int position = Has(kWritesFlags) ? 2 : 1;
    for (int at = 0; at < sources_; ++at) {
      Input& input = inputs_[0][at];
      input.type = Has(kMixed) && Field(select_high, at, 1) != 0 ? char{kHalf} : types[at + 1];
      if (at == sources_ - 1 && (Has(kReadsResult) || Has(kReadsVcc))) {
        static_cast<Operand&>(input) = Has(kReadsVcc) ? syntax.Implicit(kVcc, 2) : output_;
      } else {
        static_cast<Source&>(input) = syntax.ModifiedSource(position++, input.type);
        if (syntax.sdwa && at < 2) input.part = TakePart(syntax, at == 0 ? "src0_sel" : "src1_sel");
      }
      if (IsNarrow(input.type) && input.part.bits != 8) {
        input.part.bits = 16;
        input.sign_extend = input.type == kSigned16;
      }
      if (Has(kPacked)) {
        inputs_[1][at] = input;
        SelectHalf(inputs_[1][at], Field(select_high, at, 1));
      } else if (Field(select, at, 1) != 0 && !IsNarrow(input.type)) {
        throw Fault("unknown modifier op_sel");
      }
      SelectHalf(input, Field(select, at, 1));
    }
    if (position != syntax.operands()) throw Fault("unknown form: an operand is left over");
    if (Has(kPacked)) {
      for (int half = 0; half < 2; ++half) {
        const u32 negate = syntax.List(half == 0 ? "neg_lo" : "neg_hi");
        if (negate != 0 && !IsFloat(output_.type)) throw Fault("unknown modifier neg");
        for (int at = 0; at < sources_; ++at) inputs_[half][at].negate = Field(negate, at, 1) != 0;
      }
    } else {
      DecodeOutputPart(syntax, Has(kWritesHighHalf) || Field(select, 3, 1) != 0);
    }
  }

  static void SelectHalf(Input& input, u32 high) {
    if (high == 0) return;
    if (IsNarrow(input.type)) {
      input.part.first = 16;
    } else if (input.kind == Operand::kConstant) {
      input.value = HighWordOfConstant(input.value);
    } else {
      ++input.index;
      input.count = 1;
    }
  }

  void DecodeOutputPart(Syntax& syntax, bool high) {
    if (syntax.sdwa) {
      output_.part = TakePart(syntax, "dst_sel");
      const std::string rest = syntax.Take("dst_unused").value_or("UNUSED_PAD");
      if (rest == "UNUSED_SEXT") output_.rest = Output::kSignExtended;
      if (rest == "UNUSED_PRESERVE") output_.rest = Output::kKept;
    } else if (high && !IsNarrow(output_.type)) {
      throw Fault("unknown modifier op_sel");
    } else if (high || Has(kKeepsOtherHalf)) {
      output_.part = {static_cast<u8>(high ? 16 : 0), 16};
      output_.rest = Output::kKept;
    }
  }

  // This instruction, with the registers that s_set_gpr_idx_on chose moved along.
  VectorInstruction Indexed(const Wave& wave) const {
    VectorInstruction moved = *this;
    const auto move = [&](Operand& operand, int bit) {
      if (operand.kind != Operand::kVector || Field(wave.s[kM0], 12 + bit, 1) == 0) return true;
      operand.index += Field(wave.s[kM0], 0, 8);
      if (operand.index + operand.count <= wave.group->vector_registers) return true;
      operand.index = 0;
      return false;
    };
    // Out of range, the hardware reads v0 and writes nothing.
    for (int at = 0; at < std::min(sources_, 3); ++at) move(moved.inputs_[0][at], at);
    if (!move(moved.output_, 3)) {
      moved.output_.count = 0;
      moved.direct_ = false;
    }
    return moved;
  }

  void Compute(const Wave& wave, const Inputs& inputs, LaneArrays& arrays) const {
    std::array<Lanes, kMaxSources> low, high;
    const unsigned octets = arrays.octets;
    const bool flush = (wave.mode & kReadsSubnormals) == 0 && !Has(kSeesSubnormals);
    for (int at = 0; at < sources_; ++at) {
      const Input& input = inputs[at];
      const bool wide = IsWide(input.type);
      arrays.low[at] = Word(wave, input, 0, octets, low[at]);
      if (wide) arrays.high[at] = Word(wave, input, 1, octets, high[at]);
      if (at == 0 && dpp_) {
        arrays.low[0] = dpp_->Move(wave.v[input.index], wave.exec(), low[0]);
        if (wide) arrays.high[0] = dpp_->Move(wave.v[input.index + 1], wave.exec(), high[0]);
      }
      if (input.part.bits != 32 || input.negate || input.absolute || flush) {
        const u32*& top = wide ? arrays.high[at] : arrays.low[at];
        top = Modify(input, top, octets, flush, wide ? high[at] : low[at]);
      }
    }
    loop_(arrays);
  }

  void Run(Wave& wave) const {
    const u64 active = dpp_ ? dpp_->Written(wave.exec()) : wave.exec();
    const unsigned octets = (std::bit_width(active) + 7) / 8;
    Lanes low, high, flags;
    LaneArrays arrays;
    arrays.result_low = low.data();
    arrays.result_high = high.data();
    arrays.flags = flags.data();
    arrays.octets = octets;
    arrays.context = {immediate_, wave.mode, chip_, 0};
    const bool flushes = output_.type == kFloat && (wave.mode & kWritesSubnormals) == 0;
    const bool in_place = direct_ && active == kAllLanes && !flushes;
    if (in_place) {
      arrays.result_low = wave.v[output_.index].data();
      arrays.result_high = wave.v[output_.index + output_.count - 1].data();
    }
    Compute(wave, inputs_[0], arrays);
    if (!in_place && output_.count != 0) {
      if (!direct_ || flushes) Finish(output_, wave.mode, octets, low, high);
      if (Has(kPacked)) {
        arrays.result_low = high.data();
        Compute(wave, inputs_[1], arrays);
        Finish(output_, wave.mode, octets, high, high);
        if (output_.count == 1) {
          Fill(low.data(), octets, [&](size_t lane) { return low[lane] | high[lane] << 16; });
        }
      }
      if (output_.part.bits != 32) Place(output_, wave.v[output_.index], octets, low);
      Blend(wave.v[output_.index], low, active, octets);
      if (output_.count == 2) Blend(wave.v[output_.index + 1], high, active, octets);
    }
    if (flags_.count != 0) {
      const u64 mask = GatherBits(flags, octets) & active;
      wave.Set(flags_, mask);
      if (Has(kWritesExec)) wave.SetPair(kExec, mask);
    }
  }

  LaneLoop loop_;
  u32 traits_;
  int sources_;
  u32 immediate_;
  Chip chip_;
  bool direct_;  // The loop's result needs no more work.
  Output output_;
  Operand flags_;
  std::array<Inputs, 2> inputs_;  // For each half.
  std::optional<Dpp> dpp_;
};

}  // namespace

void LaneTable::Add(std::string_view forms, LaneLoop loop, u32 traits, u32 immediate) {
  while (!forms.empty()) {
    const std::string_view form = forms.substr(0, forms.find(' '));
    forms.remove_prefix(std::min(form.size() + 1, forms.size()));
    const size_t colon = form.find(':');
    operations_["v_" + std::string(form.substr(0, colon))] = {
        std::string(form.substr(colon + 1)), loop,
        form.starts_with("pk_") ? kPacked | (traits & ~kKeepsOtherHalf) : traits, immediate};
  }
}

const LaneOperation* LaneTable::Find(const std::string& name) const {
  const auto found = operations_.find(name);
  return found != operations_.end() ? &found->second : nullptr;
}

Action DecodeVector(Syntax& syntax) {
  static const LaneTable table = [] {
    LaneTable all;
    AddIntegerOperations(all);
    AddFloatOperations(all);
    AddConversions(all);
    return all;
  }();
  const LaneOperation* operation = table.Find(syntax.name);
  if (operation == nullptr) return {};
  const bool clamp = syntax.Flag("clamp");
  if (clamp && !IsFloat(operation->types[0])) {
    operation = table.Find(syntax.name + "+clamp");
    if (operation == nullptr) throw Fault("unknown modifier clamp");
  }
  const char result = operation->types[0];
  return VectorInstruction(syntax, *operation, clamp && (IsFloat(result) || IsNarrow(result)));
}

}  // namespace isa
