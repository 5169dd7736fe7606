PORT ?= 6379
PREFIX ?= /usr/local
# Debian's systemd units let a server execute code only under /usr/lib, so the module goes there
# too. An explicit PREFIX holds every file.
SERVICE_MODULE_DIRECTORY = $(if $(filter file,$(origin PREFIX)),/usr/lib/safestr)
PROCESSORS ?= x86_64 aarch64
SECONDS ?= 60
SERVERS ?= redis-6.2.6 redis-7.0.12 redis-7.2.11 redis-7.4.7 redis-trixie redis-8.8.0 \
	valkey-bookworm-backports valkey-trixie valkey-9.0.3 valkey-9.1.0 valkey-sid

# Only the command line may open the lab to other machines, not an environment variable.
BIND = 127.0.0.1
STUDENTS ?= 1

# Some shells export an unrelated CPU variable.
ifeq ($(origin CPU),command line)
export RUSTFLAGS += -C target-cpu=$(CPU)
endif

.DEFAULT_GOAL := build
.PHONY: help build server run demo lab lab-reset test test-matrix test-clients lint fuzz fuzz-build bench dist install clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-13s %s\n", $$1, $$2 }' Makefile

build: ## Build libsafestr.so and safestr in target/release (CPU=native tunes them to this machine)
	@scripts/setup.sh
	cargo build --release --locked

server:
	@scripts/setup.sh server

run: server build ## Start a server on loopback with redis.conf.example (PORT=6379)
	@scripts/run.sh redis.conf.example $(PORT)

demo: server build ## Run the README's example against a temporary server
	@scripts/demo.sh

lab: server build ## Start a server for each student of docs/lab.md (STUDENTS=1 PORT=6379 BIND=127.0.0.1)
	@exec scripts/lab.sh run "$(STUDENTS)" "$(PORT)" "$(BIND)"

lab-reset: ## Reset servers of a running `make lab` (STUDENTS=1 PORT=6379)
	@scripts/lab.sh reset "$(STUDENTS)" "$(PORT)"

test: server ## Test against this machine's redis-server (FILTER selects tests by name)
	@scripts/setup.sh test
	@scripts/test.sh $(FILTER)

test-matrix: ## Test against each of SERVERS, from conda-forge and Debian (needs micromamba)
	@scripts/setup.sh test
	@scripts/test-matrix.sh $(SERVERS)

lint: ## Check formatting and run clippy
	@scripts/setup.sh
	cargo fmt --check --all
	cargo clippy --locked --all-targets -- -D warnings

bench: build ## Measure against Lua and native commands (TABLES selects tables; see docs/performance.md)
	@scripts/bench.sh $(TABLES)

test-clients: ## Run real client libraries against the module (needs Python and Node.js)
	@scripts/setup.sh
	@scripts/test-clients.sh

fuzz: ## Fuzz the policy, command and RDB parsers (SECONDS=60 each; installs cargo-fuzz)
	@cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
	for target in policy commands; do \
		cargo fuzz run --sanitizer none $$target -- -max_total_time=$(SECONDS) -dict=fuzz/words.dict || exit; \
	done
	mkdir -p fuzz/corpus/rdb && cp crates/rdb/tests/fixtures/*.rdb fuzz/corpus/rdb
	cargo fuzz run --sanitizer none rdb -- -max_total_time=$(SECONDS)

# A check links nothing, so the variable only stops libfuzzer-sys from compiling libFuzzer.
fuzz-build: ## Check that the fuzz targets compile
	CUSTOM_LIBFUZZER_PATH=target/libunused.a cargo check --manifest-path fuzz/Cargo.toml --target-dir target/fuzz

dist: ## Write a .tar.gz and a .deb for each of PROCESSORS to dist/ (needs micromamba)
	@scripts/dist.sh $(PROCESSORS)

install: ## Install what `make build` built (PREFIX=/usr/local, DESTDIR)
	@scripts/install.sh "$(DESTDIR)" "$(PREFIX)" "$(SERVICE_MODULE_DIRECTORY)"

clean: ## Remove all that was built or downloaded
	rm -rf target dist fuzz/target
