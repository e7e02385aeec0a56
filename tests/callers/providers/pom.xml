<!-- OpenFeature's Java SDK and OFREP provider, and the Jackson that the manual's example also needs. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>evenhand</groupId>
  <artifactId>test-providers</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>dev.openfeature</groupId>
      <artifactId>sdk</artifactId>
      <version>1.22.0</version>
    </dependency>
    <dependency>
      <groupId>dev.openfeature.contrib.providers</groupId>
      <artifactId>ofrep</artifactId>
      <version>0.0.2</version>
    </dependency>
  </dependencies>
</project>
