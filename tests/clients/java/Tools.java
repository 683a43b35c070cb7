import java.util.Arrays;
import org.apache.kafka.common.utils.internals.Exit;

/**
 * Runs Apache Kafka's command-line tools in one JVM. Each line of input is a class and its arguments, and each tool's
 * output ends with a line that holds a form feed. The first tool to fail ends the process.
 */
final class Tools {
    public static void main(String[] args) throws ReflectiveOperationException {
        Exit.setExitProcedure((status, message) -> {
            if (status != 0) {
                System.out.flush();
                Runtime.getRuntime().halt(status);
            }
        });
        for (var line : Client.input().toList()) {
            System.err.println("running " + line);
            var words = line.split(" ");
            var main = Class.forName("org.apache.kafka.tools." + words[0]).getMethod("main", String[].class);
            main.invoke(null, (Object) Arrays.copyOfRange(words, 1, words.length));
            System.out.println("\f");
        }
    }
}
