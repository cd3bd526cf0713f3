import java.net.URI;
import java.net.http.*;
import java.nio.file.Path;

/** Posts a file to each URL with the default client, which offers to upgrade to HTTP/2. */
public class Post {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int at = 0; at < arguments.length; at += 2) {
            var body = HttpRequest.BodyPublishers.ofFile(Path.of(arguments[at + 1]));
            var request = HttpRequest.newBuilder(URI.create(arguments[at])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
