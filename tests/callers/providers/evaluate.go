// Evaluates each case on standard input through OpenFeature's provider, and prints the details as JSON.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"github.com/open-feature/go-sdk-contrib/providers/ofrep"
	"github.com/open-feature/go-sdk/openfeature"
)

// An error is also in the details, as its code.
func show[T any](found openfeature.GenericEvaluationDetails[T], _ error) {
	json.NewEncoder(os.Stdout).Encode(map[string]any{
		"value": found.Value, "reason": found.Reason, "variant": found.Variant,
		"error": found.ErrorCode, "experiment": found.FlagMetadata["experiment"],
	})
}

func main() {
	var cases []struct {
		Type, Flag, Unit string
		Fallback         any
		Attributes       map[string]any
	}
	if err := json.NewDecoder(os.Stdin).Decode(&cases); err != nil {
		log.Fatal(err)
	}
	provider := ofrep.NewProvider(os.Getenv("EVENHAND_URL"), ofrep.WithBearerToken(os.Getenv("EVENHAND_API_KEY")))
	if err := openfeature.SetProviderAndWait(provider); err != nil {
		log.Fatal(err)
	}
	client, ctx := openfeature.NewDefaultClient(), context.Background()
	for _, each := range cases {
		who := openfeature.NewEvaluationContext(each.Unit, each.Attributes)
		switch each.Type {
		case "string":
			show(client.StringValueDetails(ctx, each.Flag, each.Fallback.(string), who))
		case "boolean":
			show(client.BooleanValueDetails(ctx, each.Flag, each.Fallback.(bool), who))
		case "integer":
			show(client.IntValueDetails(ctx, each.Flag, int64(each.Fallback.(float64)), who))
		case "float":
			show(client.FloatValueDetails(ctx, each.Flag, each.Fallback.(float64), who))
		case "object":
			show(client.ObjectValueDetails(ctx, each.Flag, each.Fallback, who))
		}
	}
}
