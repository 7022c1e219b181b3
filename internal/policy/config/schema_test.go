package config_test

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/jsonschema-go/jsonschema"
	"sigs.k8s.io/yaml"

	"portguard/internal/policy/config"
)

const root = "../../../"

func readSchema(t *testing.T, path string) *jsonschema.Schema {
	t.Helper()
	var schema jsonschema.Schema
	text, err := os.ReadFile(root + path)
	if err == nil {
		err = json.Unmarshal(text, &schema)
	}
	if err != nil {
		t.Fatal(err)
	}
	return &schema
}

func TestTheSchemasHaveTheReadersKeys(t *testing.T) {
	schema := readSchema(t, "deploy/policy.schema.json")
	keysOf := func(s *jsonschema.Schema) []string { return slices.Sorted(maps.Keys(s.Properties)) }
	valuesOf := func(s *jsonschema.Schema) (values []string) {
		for _, value := range s.Enum {
			values = append(values, value.(string))
		}
		return slices.Sorted(slices.Values(values))
	}
	chart := readSchema(t, "deploy/helm/portguard/values.schema.json").Properties["policy"].PropertyNames
	// The reader lists what it knows when it meets something else.
	for text, listed := range map[string][]string{
		"xxxxxxxx: 1":                            keysOf(schema),
		"xxxxxxxx: chart":                        valuesOf(chart),
		"default: {xxxxxxxx: 1}":                 keysOf(schema.Definitions["default"]),
		"rules: [{xxxxxxxx: 1}]":                 keysOf(schema.Definitions["rule"]),
		"zones: {a: {xxxxxxxx: 1}}":              keysOf(schema.Definitions["zone"]),
		"zones: {a: {fromPods: {xxxxxxxx: 1}}}":  keysOf(schema.Definitions["fromPods"]),
		"kubernetes: {xxxxxxxx: 1}":              keysOf(schema.Definitions["kubernetes"]),
		"healthChecks: [{name: a, xxxxxxxx: 1}]": keysOf(schema.Definitions["healthCheck"]),
		"profiles: xxxxxxxx":                     valuesOf(schema.Definitions["profile"]),
	} {
		_, err := config.Parse("c.yaml", []byte(v1+text), nil)
		_, known, _ := strings.Cut(err.Error(), `"xxxxxxxx": use `)
		known, _, _ = strings.Cut(known, "\n")
		if diff := cmp.Diff(slices.Sorted(slices.Values(regexp.MustCompile(", | or ").Split(known, -1))), listed); diff != "" {
			t.Errorf("%s (-reader +schema):\n%s", text, diff)
		}
	}
}

func TestTheSchemaTakesTheManualsPoliciesAndRefusesMistakes(t *testing.T) {
	schema, err := readSchema(t, "deploy/policy.schema.json").Resolve(nil)
	if err != nil {
		t.Fatal(err)
	}
	validate := func(text string) error {
		var document any
		if err := yaml.Unmarshal([]byte(text), &document); err != nil {
			t.Fatalf("%v in:\n%s", err, text)
		}
		return schema.Validate(document)
	}
	var policies []string
	pages, _ := filepath.Glob(root + "docs/*.md")
	for _, page := range append(pages, root+"README.md") {
		text, _ := os.ReadFile(page)
		for _, block := range regexp.MustCompile("(?s)```yaml\n(version: 1.*?)```").FindAllStringSubmatch(string(text), -1) {
			policies = append(policies, block[1])
		}
	}
	if len(policies) == 0 {
		t.Fatal("the manual has no policy")
	}
	for _, profile := range config.Profiles() {
		policies = append(policies, string(profile.Text))
	}
	for _, text := range policies {
		if err := validate(text); err != nil {
			t.Errorf("%v in:\n%s", err, text)
		}
	}
	for _, text := range []string{"default: deny", "mdoe: audit", "rules: [{name: a, ports: [70000], allow: []}]", "rules: [{name: a, ports: [1]}]", "rules: [{name: a, ports: 1, allow: any, rate: 5/day}]"} {
		if validate(text) == nil {
			t.Errorf("the schema takes %s", text)
		}
	}
}
