package checks;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.redisson.Redisson;
import org.redisson.api.RMapCache;
import org.redisson.api.map.event.EntryCreatedListener;
import org.redisson.client.codec.StringCodec;
import org.redisson.config.Config;

/** Redisson with its default settings. The arguments are the sentinels' ports. */
final class RedissonCheck {
  private RedissonCheck() {}

  public static void main(String[] ports) throws Exception {
    var config = new Config().setCodec(StringCodec.INSTANCE);
    var sentinels = config.useSentinelServers().setMasterName("mymaster").setClientName("check");
    for (var port : ports) {
      sentinels.addSentinelAddress("redis://127.0.0.1:" + port);
    }
    var redisson = Redisson.create(config);
    Rounds.serve(
        token -> {
          var lock = redisson.getLock("lock:" + System.nanoTime());
          lock.lock();
          redisson.getBucket("round").set(token);
          Rounds.expect(redisson.getBucket("round").get(), token);
          lock.unlock();

          RMapCache<String, String> cache = redisson.getMapCache("cache:" + System.nanoTime());
          var created = new CompletableFuture<String>();
          EntryCreatedListener<String, String> listener = it -> created.complete(it.getValue());
          cache.addListener(listener);
          cache.put("key", token, 1, TimeUnit.HOURS);
          Rounds.expect(created.get(5, TimeUnit.SECONDS), token);
        });
  }
}
