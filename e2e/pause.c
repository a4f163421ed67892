/* Holds a pod's namespaces. The nodes cannot pull the standard pause image. */
#include <signal.h>
#include <unistd.h>

static void handle_sigterm(int signal_number) { _exit(0); }

int main(void) {
    signal(SIGTERM, handle_sigterm);
    for (;;) pause();
}
