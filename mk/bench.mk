# The benchmark. It needs Debian's nftables, iptables, ipset and time; docs/performance.md explains it.

.PHONY: bench bench-docs

BENCH = $(GO) run -exec "$(AS_ROOT)" ./test/bench -portguard bin/portguard

bench: build ## Measure portguard against its peers, and draw dist/performance.svg (BENCHFLAGS=-h for a subset)
	mkdir -p dist
	$(BENCH) -chart dist/performance.svg $(BENCHFLAGS)

bench-docs: build ## Run the whole benchmark, and put its figures and chart in docs/performance.md
	$(BENCH) -chart docs/performance.svg -page docs/performance.md
