// Evaluates each case on standard input through OpenFeature's provider, and prints the details as JSON.
import com.fasterxml.jackson.databind.*;
import com.google.common.collect.*;
import dev.openfeature.contrib.providers.ofrep.*;
import dev.openfeature.sdk.*;
import java.util.*;

public class Evaluate {
  static final ObjectMapper JSON = new ObjectMapper();

  static Value value(JsonNode node) throws Exception {
    return Value.objectToValue(JSON.treeToValue(node, Object.class));
  }

  public static void main(String[] args) throws Exception {
    var options = OfrepProviderOptions.builder()
        .baseUrl(System.getenv("EVENHAND_URL"))
        .headers(ImmutableMap.of("Authorization", ImmutableList.of("Bearer " + System.getenv("EVENHAND_API_KEY"))));
    var api = OpenFeatureAPI.getInstance();
    api.setProviderAndWait(OfrepProvider.constructProvider(options.build()));
    var client = api.getClient();
    for (JsonNode each : JSON.readTree(System.in)) {
      var who = new ImmutableContext(each.get("unit").textValue(), value(each.get("attributes")).asStructure().asMap());
      var flag = each.get("flag").asText();
      var fallback = each.get("fallback");
      FlagEvaluationDetails<?> found = switch (each.get("type").asText()) {
        case "string" -> client.getStringDetails(flag, fallback.asText(), who);
        case "boolean" -> client.getBooleanDetails(flag, fallback.asBoolean(), who);
        case "integer" -> client.getIntegerDetails(flag, fallback.asInt(), who);
        case "float" -> client.getDoubleDetails(flag, fallback.asDouble(), who);
        default -> client.getObjectDetails(flag, value(fallback), who);
      };
      var shown = new HashMap<String, Object>();
      shown.put("value", found.getValue() instanceof Value object ? new ImmutableStructure().convertValue(object) : found.getValue());
      shown.put("reason", found.getReason());
      shown.put("variant", found.getVariant());
      shown.put("error", found.getErrorCode());
      shown.put("experiment", found.getFlagMetadata().getString("experiment"));
      System.out.println(JSON.writeValueAsString(shown));
    }
    System.exit(0);
  }
}
