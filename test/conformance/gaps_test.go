package conformance

// The rows of docs/gaps.md behind each place where a test expects other verdicts than the policy gives.
const (
	gapBypass     = "cni-bypass"
	gapLate       = "host-changes"
	gapUnattached = "unguarded-interfaces"
	gapLocalPods  = "local-pods"
)
