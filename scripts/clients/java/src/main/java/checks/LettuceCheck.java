package checks;

import io.lettuce.core.ReadFrom;
import io.lettuce.core.RedisClient;
import io.lettuce.core.RedisURI;
import io.lettuce.core.codec.StringCodec;
import io.lettuce.core.masterreplica.MasterReplica;
import java.time.Duration;

/** Lettuce's MasterReplica, as a user with a prefix. The arguments are the sentinels' ports. */
final class LettuceCheck {
  private LettuceCheck() {}

  public static void main(String[] ports) throws Exception {
    var uri = RedisURI.builder().withSentinelMasterId("mymaster").withClientName("check");
    for (var port : ports) {
      var sentinel = RedisURI.builder().withHost("127.0.0.1").withPort(Integer.parseInt(port));
      uri.withSentinel(sentinel.withAuthentication("app", "secret").build());
    }
    uri.withAuthentication("app", "secret");
    var connection = MasterReplica.connect(RedisClient.create(), StringCodec.UTF8, uri.build());
    // A command that was sent to a dead member would otherwise wait for a minute.
    connection.setTimeout(Duration.ofSeconds(1));
    connection.setReadFrom(ReadFrom.REPLICA);
    var commands = connection.sync();
    Rounds.serve(
        token -> {
          commands.set("round", token);
          Rounds.expect(commands.get("round"), token);
        });
  }
}
