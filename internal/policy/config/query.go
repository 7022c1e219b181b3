package config

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/itchyny/gojq"

	"portguard/internal/policy"
	"portguard/internal/wording"
)

// queryTime ends a query that never would.
const queryTime = 10 * time.Second

// compileQuery gives a query no access to the environment, to files or to other input.
func compileQuery(text string) (*gojq.Code, error) {
	query, err := gojq.Parse(text)
	if err != nil {
		return nil, err
	}
	return gojq.Compile(query)
}

func parseQuery(text string) (string, error) {
	if _, err := compileQuery(text); err != nil {
		return "", fmt.Errorf("bad query: %w: write it as for jq, such as '.prefixes[].ip_prefix'", err)
	}
	return text, nil
}

// parseJSON takes the strings that the query gives, alone or in lists. With no query the file must be a list of strings.
func (l *List) parseJSON(text, query string) {
	at := policy.Position{File: l.path}
	code, err := compileQuery(query)
	if query == "" {
		code, err = compileQuery(".")
	}
	ctx, cancel := context.WithTimeout(context.Background(), queryTime)
	defer cancel()
	for decoder := json.NewDecoder(strings.NewReader(text)); err == nil; {
		var document any
		if err = decoder.Decode(&document); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			err = fmt.Errorf("not valid JSON: %w", err)
			break
		}
		results := code.RunWithContext(ctx, document)
		for result, more := results.Next(); more && err == nil; result, more = results.Next() {
			err = l.addResult(result, at, query != "")
		}
	}
	if !errors.Is(err, errEnough) {
		l.Failf(at, "%v", err)
	}
}

var errEnough = errors.New("there is no use in reading on")

func (l *List) addResult(result any, at policy.Position, hasQuery bool) error {
	switch result := result.(type) {
	case nil: // A provider's IPv4 entries have no IPv6 field.
		return nil
	case string:
		if !l.add(word{trim(result), at}) {
			return errEnough
		}
		return nil
	case []any:
		for _, item := range result {
			if err := l.addResult(item, at, hasQuery); err != nil {
				return err
			}
		}
		return nil
	case error:
		return fmt.Errorf("the query fails: %s", wording.Quote(result.Error()))
	}
	if !hasQuery {
		return errors.New("this JSON is no plain list of addresses: give the zone a `query` that picks them out, such as '.prefixes[].ip_prefix'")
	}
	return fmt.Errorf("the query gives %s, which is no address: pick out strings", wording.Quote(gojq.Preview(result)))
}
