package checks;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;

/** Does a round of work for each line of input, whose text it writes under the key `round`. */
final class Rounds {
  /** A round fails for a while after the death of the client's member, and is tried again. */
  interface Round {
    void run(String token) throws Exception;
  }

  private Rounds() {}

  static void serve(Round round) throws Exception {
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (var token = input.readLine(); token != null; token = input.readLine()) {
      while (!succeeds(round, token)) {
        Thread.sleep(100);
      }
      System.out.println(token);
    }
    System.exit(0);
  }

  private static boolean succeeds(Round round, String token) {
    try {
      round.run(token);
      return true;
    } catch (Exception failure) {
      System.err.println(failure);
      return false;
    }
  }

  /** A wrong answer ends the check, and is never tried again. */
  static void expect(Object actual, Object expected) {
    if (!expected.equals(actual)) {
      System.err.println("got " + actual + ", expected " + expected);
      System.exit(1);
    }
  }
}
