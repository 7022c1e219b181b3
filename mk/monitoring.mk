PROMTOOL ?= promtool

.PHONY: test-monitoring

test-monitoring: ## Check and test the alert rules (needs promtool)
	$(PROMTOOL) check rules deploy/monitoring/alerts.yaml
	$(PROMTOOL) test rules deploy/monitoring/alerts_test.yaml
