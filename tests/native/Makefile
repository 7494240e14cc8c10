# Runs the CPU kernels without Python, on machines real and emulated. See docs/portability.md.

PYTHON ?= python3
CLANG ?= clang++
CASES ?= 2000
SEED ?= 0
CSRC ?= ../../csrc
BUILD ?= ../../build/native

TORCH := $(shell $(PYTHON) -c \
  'from importlib.util import find_spec; print(*find_spec("torch").submodule_search_locations)')

# As in setup.py.
FLAGS = -std=c++20 -ffp-contract=off -Wno-psabi -isystem $(TORCH)/include -iquote $(CSRC)
AVX2 = -mavx2 -mfma -mf16c
AVX512 = $(AVX2) -mavx512f -mavx512bw -mavx512dq -mavx512vl

# Inlining instrumented code takes the compiler minutes a file.
SANITIZED = -O0 -Dalways_inline=unused -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
RUNNABLE := DEFAULT $(shell grep -qsw avx2 /proc/cpuinfo && echo AVX2) \
  $(shell grep -qsw avx512vl /proc/cpuinfo && echo AVX512)

.PHONY: sanitize avx512-emulated neon no-avx
.SECONDARY:
.SECONDEXPANSION:
.DELETE_ON_ERROR:

sanitize: $(RUNNABLE:%=$(BUILD)/sanitize/%/check)
	$(foreach check,$^,$(check) $(CASES) $(SEED) &&) true

avx512-emulated: $(BUILD)/emulated/AVX512/check
	$< $(CASES) $(SEED)

neon: $(BUILD)/neon/DEFAULT/check
	qemu-aarch64 $< $(CASES) $(SEED)

no-avx: $(BUILD)/no-avx/DEFAULT/check
	qemu-x86_64 -cpu Nehalem $< $(CASES) $(SEED)

# ---- Programs: BUILD/<way of building>/<capability>/check.

vpath %.cpp $(CSRC)/cpu $(CSRC)/cpu/ops $(CSRC)/cpu/memory
KERNELS := $(notdir $(patsubst %.cpp,%.o,$(wildcard $(CSRC)/cpu/*/*.cpp)))
DRIVER := main.o arrays.o softmax_cases.o loss_cases.o copy_cases.o stand_ins.o
MACHINE = host

$(BUILD)/sanitize/%: WAY = $(SANITIZED)
$(BUILD)/emulated/%: WAY = $(SANITIZED)
$(BUILD)/emulated/%: override CXX = $(CLANG)
$(BUILD)/no-avx/%: WAY = -O2
$(BUILD)/neon/%: WAY = -O3 -static
$(BUILD)/neon/%: MACHINE = neon
$(BUILD)/neon/%: override CXX = aarch64-linux-gnu-g++

$(BUILD)/%/check: $$(addprefix $(BUILD)/$$*/,$(KERNELS) plan.o launch.o) \
    $$(addprefix $(BUILD)/$$(MACHINE)/driver/,$(DRIVER))
	$(CXX) $(WAY) $^ -o $@

$(BUILD)/emulated/AVX512/check: $(BUILD)/emulated/AVX512/avx512_intrinsics.o

# The wider builds are linked after the baseline, as in the library. Neither their initialisers nor
# their copies of inline functions may run.
$(BUILD)/no-avx/DEFAULT/check: $(foreach wide,AVX2 AVX512,$(KERNELS:%=$(BUILD)/no-avx/$(wide)/%))

# ---- Objects.

CAPABILITY = $(notdir $(@D))
KERNEL_FLAGS = $(FLAGS) $(WAY) -DCPU_CAPABILITY=$(CAPABILITY) -DCPU_CAPABILITY_$(CAPABILITY) \
  $($(CAPABILITY))

$(BUILD)/%.o: $$(notdir $$*).cpp
	@mkdir -p $(@D)
	$(CXX) $(KERNEL_FLAGS) -MMD -MP -c $< -o $@

$(BUILD)/host/driver/%.o: %.cpp
	@mkdir -p $(@D)
	c++ $(FLAGS) -O1 -Wall -MMD -MP -c $< -o $@

$(BUILD)/neon/driver/%.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O1 -MMD -MP -c $< -o $@

# The front end sees AVX-512. The back end does not, and so splits each vector in two. The few
# intrinsics that it then lacks become calls into avx512_intrinsics.cpp.
$(BUILD)/emulated/AVX512/%.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(KERNEL_FLAGS) -MMD -MP -MT $@ -S -emit-llvm -Xclang -disable-llvm-passes $< -o $(@:.o=.ll)
	sed -E 's/\+(avx512[a-z]*|evex512),//g; /@llvm\.x86\.avx512\./{s//@emulated./; s/ immarg//g}' \
	  $(@:.o=.ll) | $(CXX) $(WAY) -c -x ir - -o $@
	@rm $(@:.o=.ll)

-include $(wildcard $(BUILD)/*/*/*.d)
