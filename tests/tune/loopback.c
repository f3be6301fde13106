// Preloaded into a test's Ray cluster: refuses, and logs, any use of an address but loopback.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int refused(const char *call, const char *host) {
  if (strstr(host, "127.0.0.1") || !strcmp(host, "::1") || !strcmp(host, "localhost")) return 0;
  FILE *log = fopen(getenv("LOOPBACK_LOG"), "a");
  fprintf(log, "%s %s in %s\n", call, host, program_invocation_short_name);
  fclose(log);
  return errno = ENETUNREACH;
}

static int outside(const char *call, const struct sockaddr *address, socklen_t size) {
  char host[NI_MAXHOST];
  if (address->sa_family != AF_INET && address->sa_family != AF_INET6) return 0;
  getnameinfo(address, size, host, sizeof host, NULL, 0, NI_NUMERICHOST);
  return refused(call, host);
}

int connect(int socket, __CONST_SOCKADDR_ARG address, socklen_t size) {
  return outside("connect", address.__sockaddr__, size) ? -1 : REAL(connect)(socket, address, size);
}

int listen(int socket, int backlog) {
  struct sockaddr_storage address;
  socklen_t size = sizeof address;
  getsockname(socket, (struct sockaddr *)&address, &size);
  return outside("listen", (struct sockaddr *)&address, size) ? -1 : REAL(listen)(socket, backlog);
}

int getaddrinfo(const char *host, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
  if (host && refused("resolve", host)) return EAI_NONAME;
  return REAL(getaddrinfo)(host, service, hints, found);
}
