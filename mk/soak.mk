.PHONY: soak

soak: ## Reload and kill the daemon under traffic, for up to a quarter of an hour (SOAKFLAGS='-reloads 50 -kills 5')
	$(GO) test -exec "$(AS_ROOT)" -tags soak -count 1 -timeout 60m -v ./test/soak $(SOAKFLAGS)
