// A LiteRT delegate that takes no ops. When it is prepared, it says so in the file that its one
// option, "log", names. It fails if it cannot.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Delegate {
  char *log;
  int (*prepare)(void *context, struct Delegate *self);
  void *unused[5];
} Delegate;

static int prepare(void *context, Delegate *self) {
  FILE *file = fopen(self->log, "a");
  if (!file) return 1;
  fputs("prepared\n", file);
  return fclose(file);
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void *report) {
  if (count != 1 || strcmp(keys[0], "log")) return NULL;
  Delegate *self = calloc(1, sizeof *self);
  self->log = strdup(values[0]);
  self->prepare = prepare;
  return self;
}

void tflite_plugin_destroy_delegate(Delegate *self) {
  if (self) free(self->log);
  free(self);
}
