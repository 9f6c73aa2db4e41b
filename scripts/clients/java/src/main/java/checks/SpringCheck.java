package checks;

import java.time.Duration;
import java.util.Set;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.springframework.context.ApplicationListener;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Configuration;
import org.springframework.data.redis.connection.RedisSentinelConfiguration;
import org.springframework.data.redis.connection.lettuce.LettuceClientConfiguration;
import org.springframework.data.redis.connection.lettuce.LettuceConnectionFactory;
import org.springframework.data.redis.core.StringRedisTemplate;
import org.springframework.session.FindByIndexNameSessionRepository;
import org.springframework.session.Session;
import org.springframework.session.data.redis.RedisIndexedSessionRepository;
import org.springframework.session.data.redis.config.annotation.web.http.EnableRedisIndexedHttpSession;
import org.springframework.session.events.SessionExpiredEvent;

/** Spring's indexed sessions, which need notifications. The arguments are the sentinels' ports. */
final class SpringCheck {
  @Configuration(proxyBeanMethods = false)
  @EnableRedisIndexedHttpSession
  static class Sessions {}

  private static final LinkedBlockingQueue<String> EXPIRED = new LinkedBlockingQueue<>();

  private SpringCheck() {}

  public static void main(String[] ports) throws Exception {
    var sentinels = new RedisSentinelConfiguration().master("mymaster");
    for (var port : ports) {
      sentinels.sentinel("127.0.0.1", Integer.parseInt(port));
    }
    var client = LettuceClientConfiguration.builder().clientName("check").build();
    var connections = new LettuceConnectionFactory(sentinels, client);
    var context = new AnnotationConfigApplicationContext();
    context.registerBean(LettuceConnectionFactory.class, () -> connections);
    context.register(Sessions.class);
    context.addApplicationListener(new ExpiryListener());
    context.refresh();
    var sessions = context.getBean(RedisIndexedSessionRepository.class);
    Rounds.serve(
        token -> {
          letSessionExpire(sessions);
          new StringRedisTemplate(connections).opsForValue().set("round", token);
        });
  }

  private static <S extends Session> void letSessionExpire(
      FindByIndexNameSessionRepository<S> sessions) throws Exception {
    var principal = "user" + System.nanoTime();
    var session = sessions.createSession();
    session.setAttribute(FindByIndexNameSessionRepository.PRINCIPAL_NAME_INDEX_NAME, principal);
    sessions.save(session);
    Rounds.expect(sessions.findByPrincipalName(principal).keySet(), Set.of(session.getId()));
    session.setMaxInactiveInterval(Duration.ofSeconds(1));
    sessions.save(session);
    for (var id = ""; !session.getId().equals(id); id = EXPIRED.poll(5, TimeUnit.SECONDS)) {
      if (id == null) {
        throw new TimeoutException("no event has told of the session's end");
      }
    }
  }

  private static final class ExpiryListener implements ApplicationListener<SessionExpiredEvent> {
    @Override
    public void onApplicationEvent(SessionExpiredEvent event) {
      EXPIRED.add(event.getSessionId());
    }
  }
}
